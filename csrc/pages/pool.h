// The slots of one tier. Every group views the same memory at its own stride, and a slab changes
// group in the books alone.
#pragma once

#include "index/table.h"
#include "index/types.h"

namespace kvflow {

class Pool {
 public:
  // Slabs below `first` are never handed out.
  Pool(const Geometry& geometry, int first);

  // A free slot, or kNoSlot. A slab is claimed while it has a pinned slot; claimed ones fill first.
  // The caller gives it its owner at once.
  Slot take(int group, bool may_claim);
  void give_back(int group, Slot slot);
  void set_owner(int group, Slot slot, PageId owner);

  void pin(int group, Slot slot) {
    if (uniform_)
      claimed_[group] += slot < bound_;
    else
      pin_slab(group, slot, 1);
  }
  void unpin(int group, Slot slot) {
    if (uniform_)
      claimed_[group] -= slot < bound_;
    else
      pin_slab(group, slot, -1);
  }

  // Slabs from `bound` on are retiring: they are neither handed out nor counted as claimed.
  void set_bound(int bound, const std::vector<int>& claimed_below);
  int bound() const { return bound_; }
  int first() const { return first_; }
  int slabs_touched() const { return fresh_; }
  bool retiring(int group, Slot slot) const { return slot >= int64_t{bound_} * per_slab_[group]; }

  bool uniform() const { return uniform_; }
  int per_slab(int group) const { return per_slab_[group]; }
  int slab_of(int group, Slot slot) const { return slot / per_slab_[group]; }
  int64_t slab_bytes() const { return slab_bytes_; }
  int64_t offset(int group, Slot slot) const { return slot * (slab_bytes_ / per_slab_[group]); }
  int claimed(int group) const { return claimed_[group]; }
  int64_t used(int group) const { return used_[group]; }
  int free_slabs() const { return static_cast<int>(free_.size()) + std::max(0, bound_ - fresh_); }
  // Each slot's page, or none.
  std::span<const PageId> owners(int slab) const;

  // These two are only for pools that are not uniform.
  int pinned_in(int slab) const { return slabs_[slab + 1].pinned; }
  int group_of(int slab) const { return slabs_[slab + 1].group; }

  void audit() const;

 private:
  struct Slab {
    int group = -1, used = 0, pinned = 0;
    int lowest_free = 0;
    Queue<int>* queue = nullptr;
    Links<int> links{};
    std::vector<PageId> owners;
  };

  int take_slab();
  void pin_slab(int group, Slot slot, int change);
  void requeue(int index);

  int64_t slab_bytes_;
  std::vector<int> per_slab_;
  bool uniform_;  // One page a slab in every group: such a pool needs no slab records.
  int first_, fresh_, bound_;
  std::vector<int> free_;
  std::vector<int> claimed_;
  std::vector<int64_t> used_;
  Table<Slot, PageId> owners_;
  std::vector<Slab> slabs_;                           // Slab i is at i + 1, since 0 ends a queue.
  std::vector<std::array<Queue<int>, 2>> with_room_;  // By group: unclaimed, claimed.
};

}  // namespace kvflow
