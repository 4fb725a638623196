#pragma once

#include <cstddef>

#include "index/types.h"

namespace kvflow {

// FIPS 180-4, with the CPU's SHA extensions where it has them.
Key sha256(const void* data, size_t size);

// The digest of `prefix` followed by `data`: one link of a chain.
Key chain(const Key& prefix, const void* data, size_t size);

}  // namespace kvflow
