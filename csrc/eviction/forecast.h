// Follows the requests, and says until when one tier should keep each of their blocks.
#pragma once

#include "eviction/duel.h"
#include "eviction/history.h"
#include "eviction/reuse_model.h"
#include "eviction/visit.h"
#include "pages/sequence.h"

namespace kvflow {

// A tier's size, in blocks.
struct Room {
  float total, in_use;
};

class Forecast {
 public:
  Forecast(int block_tokens, float blocks, uint32_t first_epoch);

  // After a large change of size, learning starts again.
  bool suits(float blocks) const { return blocks <= 2 * sized_for_ && sized_for_ <= 4 * blocks; }
  // `cached` is the blocks that this tier, or a faster one, supplied. Only the disk's ranks
  // depend on `seconds`.
  void arrive(const Sequence& sequence, Visit& visit, int cached, Room room, float seconds);
  void leave(const Sequence& sequence, Visit& visit, Room room, float seconds);

  // The epoch until which to keep a page that saves 2^-discount of the usual work per byte.
  uint32_t due(const Stretch& stretch, int discount);
  bool shortens(int discount) const { return model_.share(discount) < 1; }
  // What LRU would give a page used now, and the least that an undiscounted page is given.
  uint32_t lru_due() const { return lru_due_; }
  uint32_t least_due() const { return duel_.trusts_plan() ? present() : lru_due_; }
  uint32_t latest_due() const { return std::max(latest_due_, lru_due_); }
  // The blocks saved per block kept, by window pages this far from the end of their prompt.
  float resume_rate(int distance) const;
  // Where the request is likely to part from others: near the end of what was seen before.
  BlockRange fork(const Visit& visit) const { return {visit.known, next_depth(visit.known) + 1}; }

 private:
  static constexpr int kLandmarks = 16, kFork = kLandmarks - 1;

  uint32_t present() const { return model_.now() + skipped_; }
  int next_depth(int depth) const;
  void add_checkpoints(const Sequence& sequence, Visit& visit, int blocks);
  int recall(Visit& visit);
  void remember(const Checkpoint& checkpoint, int landmark, float keep);
  void withdraw(Sighting& sighting, bool hit);
  void next_epoch(Room room);
  void time_epoch(float seconds);
  void rate_landmarks(float doubt);
  void divide(Visit& visit, int known, int new_category, int prompt_blocks) const;
  void advance(int blocks, Room room, float seconds);

  const int block_tokens_;
  const float sized_for_;
  int stride_;
  History history_;
  ReuseModel model_;
  Duel duel_;
  // Pages are due on a calendar that jumps past them all when the plan is dropped.
  uint32_t skipped_, lru_due_, latest_due_ = 0;
  float progress_ = 0, in_use_ = 0;
  float epoch_began_ = 0, epoch_seconds_ = 0;
  // By landmark: the blocks that returning requests ran through, and saved by resuming there.
  std::array<float, kLandmarks> passed_{}, resumed_{}, resume_rates_;
};

}  // namespace kvflow
