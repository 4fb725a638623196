// The adaptive eviction policy: each page is due at some epoch, and the earliest goes first.
#pragma once

#include <map>
#include <optional>

#include "eviction/forecast.h"
#include "pages/directory.h"

namespace kvflow {

// A value for each page, zero at first. It takes no memory in a tier that is switched off.
template <class T>
class PerPage {
 public:
  T& operator[](PageId id) {
    if (id >= end_) grow(id);
    return values_[id];
  }
  void reset(PageId id) {
    if (id < end_) values_[id] = {};
  }

 private:
  [[gnu::noinline]] void grow(PageId id) {
    PageId end{static_cast<uint32_t>(id) + 256};
    values_.cover(end);
    std::fill(values_.row(end_), values_.row(end), T{});
    end_ = end;
  }

  Table<PageId, T> values_;
  PageId end_{};
};

class Adaptive final : public EvictionPolicy {
 public:
  explicit Adaptive(PageDirectory& pages);

  void insert(PageId id, Tier tier) override;
  void erase(PageId id, Tier tier) override;
  PageId victim(Tier tier) override {
    const Queues& queues = orders_[tier].queues;
    return queues.empty() ? kNoPage : queues.begin()->second.front;
  }

  void allocated(std::span<const PageId> ids) override;
  void arrived(Sequence& sequence) override;
  void published(const Sequence& sequence, BlockRange blocks) override;
  void snapshot_taken(const Sequence& sequence, PageId id) override;
  void went_stale(const Sequence& sequence, int group, BlockRange blocks) override;
  void leaving(Sequence& sequence) override;

  void set_disk_bytes(int64_t bytes) override { disk_bytes_ = bytes; }
  float block_lag(const Sequence& sequence, int block) const override {
    return follows(kDisk, sequence) ? visit_of(sequence, kDisk).at(block).lag : 0;
  }
  float page_lag(PageId id) override { return disk_bytes_ ? lags_[id] : 0; }

 private:
  static constexpr int kDisk = kTiers;

  // A page's standing in one tier.
  struct Term {
    uint32_t due : 31;
    uint32_t discounted : 1;
    uint32_t filed;  // The epoch under which it is queued.
  };

  // The lowest priority first, then the earliest epoch, then the least recently used.
  using Queues = std::map<uint64_t, Queue<PageId>>;
  struct Order {
    Queues queues;
    Queues::iterator latest = queues.end();  // Pages come and go in runs.
  };
  struct Visits : PolicyNotes {
    Visit by_tier[kDisk + 1];
  };

  static Visit& visit_of(const Sequence& sequence, int tier) {
    return static_cast<Visits&>(*sequence.notes).by_tier[tier];
  }
  Queues::iterator queue(PageId id, Tier tier);
  int64_t tier_bytes(int tier) const;
  Room room(int tier) const;
  bool follows(int tier, const Sequence& sequence) const {
    return forecasts_[tier] && sequence.notes && !visit_of(sequence, tier).stretches.empty();
  }
  void extend(int tier, PageId id, uint32_t due, bool discounted);
  void rate_snapshot(const Sequence& sequence, size_t index);
  int snapshot_discount(int blocks_saved);

  PageDirectory& pages_;
  const Layout& layout_;
  const int block_tokens_;
  int full_group_ = -1;
  int64_t full_bytes_ = 0, window_bytes_ = 0, state_bytes_ = 0;  // Of one block, or one snapshot.
  int64_t disk_bytes_ = 0;
  float mean_snapshot_blocks_ = 0;
  std::optional<Forecast> forecasts_[kTiers + 1];
  Order orders_[kTiers];
  PerPage<Term> terms_[kTiers];
  PerPage<float> lags_;
};

}  // namespace kvflow
