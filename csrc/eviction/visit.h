// What one tier's forecast knows of one request.
#pragma once

#include <cstdint>
#include <vector>

namespace kvflow {

// A prefix of the request that the history follows.
struct Checkpoint {
  uint64_t fingerprint;
  int depth;  // In blocks.
  uint8_t log_blocks, category, returns, turn;
};

// The blocks before `end`, back to the previous stretch, are kept for the same time.
struct Stretch {
  int end;
  float keep;  // In epochs. It never rises along a request, so a child goes before its parent.
  float lag;   // The same for the disk: by how many seconds its rank is set back.
};

struct Visit {
  std::vector<Checkpoint> checkpoints;
  std::vector<Stretch> stretches;  // Empty until the request arrives. The last has no end.
  int known = 0;                   // The depth of the last checkpoint that had been seen before.
  int counted = 0;                 // The blocks that the clock has been told of.
  uint8_t turn = 0, output_category = 0;

  const Stretch& at(int block) const {
    const Stretch* stretch = stretches.data();
    while (stretch->end <= block) ++stretch;
    return *stretch;
  }
};

}  // namespace kvflow
