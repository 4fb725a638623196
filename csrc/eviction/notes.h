// What eviction remembers of one request.
#pragma once

#include <optional>

#include "eviction/history.h"

namespace kvflow {

using TenantId = uint16_t;  // 0 is nobody.

// The pages that someone is expected to come for.
struct Claim {
  std::vector<PageId> pages;
  uint64_t made = 0;
};

// How a prompt stands to those that are cached.
enum class Descent : uint8_t {
  kNone,
  kExtends,   // It goes on from the very end of one.
  kRewrites,  // It replaces the last few tokens of one.
  kForks,     // It parts from others where more will.
};

struct Notes final : PolicyNotes {
  static Notes& of(const Sequence& sequence) { return static_cast<Notes&>(*sequence.notes); }

  Visit visit;
  std::vector<float> lags;  // On the disk, for each of the visit's runs.
  Descent descent = Descent::kNone;
  int resumed_block = 0;
  bool waiting = false;
  Claim claim;
  std::optional<float> returns_within;  // Seconds. 0 is never.
  TenantId tenant = 0;
};

}  // namespace kvflow
