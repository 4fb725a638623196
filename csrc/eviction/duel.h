// Plays LRU and the learned plan side by side, in counts of blocks, and says which one to follow.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace kvflow {

// A cache that knows only how many blocks are due at each epoch. The earliest go first.
class ShadowCache {
 public:
  // Blocks are due less than this many epochs ahead, and are forgotten as long after.
  static constexpr uint32_t kReach = 512;

  void add(uint32_t due, int blocks);
  // Returns how many of them it still held.
  float remove(uint32_t due, int blocks);
  void shrink_to(float room);
  void begin_epoch(uint32_t now);

 private:
  struct Cohort {
    float blocks, held;
  };
  Cohort& cohort(uint32_t due) { return cohorts_[due % cohorts_.size()]; }

  std::array<Cohort, 2 * kReach> cohorts_{};
  uint32_t earliest_ = 0;
  double held_ = 0;
};

class Duel {
 public:
  // Blocks last used at epoch `used` become idle, or stop being so.
  void add(uint32_t used, uint32_t due, int blocks) {
    lru_.add(used, blocks);
    plan_.add(due, blocks);
  }
  void remove(uint32_t used, uint32_t due, int blocks, bool hit) {
    float lead = plan_.remove(due, blocks) - lru_.remove(used, blocks);
    if (hit) request_lead_ += lead;
  }
  void shrink_to(float room) {
    lru_.shrink_to(room);
    plan_.shrink_to(room);
  }
  void end_request();
  // Returns whether the plan has begun to lose clearly, which means that the traffic has changed.
  bool begin_epoch(uint32_t now);
  bool trusts_plan() const { return trusts_plan_; }

 private:
  // The blocks that the plan had and LRU did not, less the reverse. Older requests count less.
  struct Lead {
    float blocks = 0, variance = 0;
    bool above(float deviations) const;
    void fade(float half_life);
  };

  ShadowCache lru_, plan_;
  float request_lead_ = 0;
  Lead lasting_, recent_;
  bool trusts_plan_ = false;
};

}  // namespace kvflow
