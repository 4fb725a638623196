#pragma once

#include <cstdint>

namespace kvflow::copy {

// One row of a batch, laid out as the rows of the NumPy array that Python passes.
struct Span {
  uint64_t source;
  uint64_t destination;
  uint64_t bytes;
};

}  // namespace kvflow::copy
