// The adaptive eviction policy: each page is due at some epoch, and the earliest goes first.
#pragma once

#include <memory>
#include <optional>

#include "eviction/eviction.h"
#include "eviction/forecast.h"

namespace kvflow {

class Pages;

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

class Adaptive {
 public:
  Adaptive(const Pages& pages, PageTable& table, int block_tokens);
  std::unique_ptr<EvictionOrder> make_order(Tier tier);
  void set_disk_bytes(int64_t bytes) { disk_bytes_ = bytes; }

  void allocated(PageId id) {
    for (auto& terms : terms_) terms.reset(id);
    lags_.reset(id);
  }
  // Each of these comes before the pages concerned are unpinned.
  void arrive(Sequence& sequence);
  void leave(Sequence& sequence);
  void window_passed(const Sequence& sequence, int group, BlockRange blocks);
  void snapshot_taken(const Sequence& sequence, PageId id) {
    published(sequence, sequence.committed / block_tokens_ - 1, id);
    rate_snapshot(sequence, sequence.snapshots.size() - 1);
  }

  // The disk ranks by time of use, less these seconds. They never fall along a request.
  static float disk_lag(const Sequence& sequence, int block);
  float disk_lag(PageId id) { return disk_bytes_ ? lags_[id] : 0; }
  void published(const Sequence& sequence, int block, PageId id) {
    if (disk_bytes_) lags_[id] = disk_lag(sequence, block);
  }

 private:
  class Order;
  static constexpr int kDisk = kTiers;

  // A page's standing in one tier.
  struct Term {
    uint32_t due : 31;
    uint32_t discounted : 1;
    uint32_t filed;  // The epoch under which it is queued.
  };

  int64_t tier_bytes(int tier) const;
  Room room(int tier) const;
  bool follows(int tier, const Sequence& sequence) const {
    return forecasts_[tier] && !sequence.visits[tier].stretches.empty();
  }
  void extend(int tier, PageId id, uint32_t due, bool discounted);
  void rate_snapshot(const Sequence& sequence, size_t index);
  int snapshot_discount(int blocks_saved);

  const Pages& pages_;
  PageTable& table_;
  const int block_tokens_;
  int full_group_ = -1;
  int64_t full_bytes_ = 0, window_bytes_ = 0, state_bytes_ = 0;  // Of one block, or one snapshot.
  int64_t disk_bytes_ = 0;
  float mean_snapshot_blocks_ = 0;
  std::optional<Forecast> forecasts_[kTiers + 1];
  PerPage<Term> terms_[kTiers];
  PerPage<float> lags_;
};

}  // namespace kvflow
