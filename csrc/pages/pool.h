// The slots of one tier. Every group views the same memory at its own stride, and a slab changes
// group in the books alone.
#pragma once

#include "index/table.h"
#include "index/types.h"

namespace kvflow {

// What a free slot holds.
enum class Contents : uint8_t {
  kZero,
  kOwn,      // Zeros, and values that its group wrote.
  kForeign,  // Another group's values, or a torn load. No kernel may meet them.
};

struct Taken {
  Slot slot = kNoSlot;
  Contents contents = Contents::kOwn;
};

class Pool {
 public:
  // Slabs below `first` are never handed out. Unless it `tracks` contents, no slot is foreign.
  Pool(const Geometry& geometry, int first, bool tracks);
  void prepare(int slabs);

  // A free slot, if any; the caller gives it its owner at once. A slab is claimed while it has a
  // pinned slot. Claimed ones fill first, and foreign ones last.
  Taken take(int group, bool may_claim) {
    if (!uniform_) return take_in_slabs(group, may_claim);
    auto [slab, contents] = take_slab(group);
    if (slab < 0) return {};
    ++used_[group];
    return {slab - base_[group], contents};
  }
  // How many slots `take` would give next from one place, none of them foreign.
  size_t ready_slots(int group, size_t most) const;
  // Takes those, for these owners, and pins them. Calls `place(owner, taken)` for each.
  void take_ready(int group, std::span<const PageId> owners, auto&& place) {
    const int count = owners.size();
    used_[group] += count;
    if (per_slab_[group] == 1) {
      Stack<int>& list = free_[own_list(group)];
      const bool fresh = list.empty();
      const int base = base_[group], first = fresh_;
      if (fresh) cover(fresh_ += count);
      for (int at = 0; at < count; ++at) {
        const int slab = fresh ? first + at : list.pop();
        *owners_.row(slab) = owners[at];
        if (!uniform_) slabs_[slab + 1] = {.group = group, .used = 1, .pinned = 1};
        place(owners[at], Taken{slab - base, fresh ? Contents::kZero : empty_contents(slab)});
      }
      claimed_[group] += count;
      return;
    }
    const int index = with_room_[group][1].front;
    Slab& slab = slabs_[index];
    for (PageId owner : owners) {
      const int at = slab.lowest_free++;
      owners_.row(index - 1)[at] = owner;
      place(owner, Taken{(index - 1) * per_slab_[group] + at, contents_.row(index - 1)[at]});
    }
    slab.used += count, slab.pinned += count;
    requeue(index);
  }
  // A slot in an empty slab that is not zero.
  Slot take_written(int group);
  // The same, for a foreign slot that follows `slot` in its slab.
  Slot take_foreign_after(int group, Slot slot);
  void give_back(int group, Slot slot, Contents contents);
  void set_owner(int group, Slot slot, PageId owner);

  void pin(int group, Slot slot) {
    if (uniform_)
      claimed_[group] += slot + base_[group] < bound_;
    else
      pin_slab(group, slot, 1);
  }
  void unpin(int group, Slot slot) {
    if (uniform_)
      claimed_[group] -= slot + base_[group] < bound_;
    else
      pin_slab(group, slot, -1);
  }

  // Slabs from `bound` on are retiring: they are neither handed out nor counted as claimed.
  void set_bound(int bound, const std::vector<int>& more_claimed);
  int bound() const { return bound_; }
  int first() const { return first_; }
  int slabs_touched() const { return fresh_; }
  bool lies_past(int slabs, int group, Slot slot) const {
    return slot + base_[group] >= int64_t{slabs} * per_slab_[group];
  }
  bool shrinking() const { return bound_ < fresh_; }
  bool retiring(int group, Slot slot) const { return lies_past(bound_, group, slot); }

  bool uniform() const { return uniform_; }
  bool tracks() const { return tracks_; }
  // The groups of one partition compete for its slabs. Most pools are a single one.
  bool partitioned() const { return partitioned_; }
  int partitions() const { return partitioned_ ? per_slab_.size() : 1; }
  int partition_of(int group) const { return partitioned_ ? group : 0; }
  int partition_slabs(int group) const { return base_[group + 1] - base_[group]; }
  int per_slab(int group) const { return per_slab_[group]; }
  int slab_of(int group, Slot slot) const { return slot / per_slab_[group] + base_[group]; }
  int64_t slab_bytes() const { return slab_bytes_; }
  int64_t stride(int group) const { return slab_bytes_ / per_slab_[group]; }
  int claimed(int group) const { return claimed_[group]; }
  int64_t used(int group) const { return used_[group]; }
  int free_slabs(int partition) const;
  int zero_slabs() const { return free_[zero_list_].size() + std::max(0, bound_ - fresh_); }
  int64_t free_bytes() const;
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
  };

  int own_list(int group) const { return tracks_ || partitioned_ ? group : 0; }
  // Of the one slot of a slab in its group's own list.
  Contents empty_contents(int slab) const {
    return tracks_ && !uniform_ ? *contents_.row(slab) : Contents::kOwn;
  }
  int pop(int list) { return free_[list].pop(); }
  int pop_written();
  std::pair<int, Contents> take_slab(int group) {
    if (!free_[own_list(group)].empty()) return {pop(own_list(group)), Contents::kOwn};
    if (!free_[zero_list_].empty()) return {pop(zero_list_), Contents::kZero};
    if (fresh_ < bound_) return {take_fresh(), Contents::kZero};
    return {tracks_ ? pop_written() : -1, Contents::kForeign};
  }
  void cover(int slab);
  [[gnu::noinline]] int take_fresh();
  // These two are kept out of line, so that a uniform pool pays nothing for them.
  [[gnu::noinline]] Taken take_in_slabs(int group, bool may_claim);
  [[gnu::noinline]] void give_back_to_slab(int group, Slot slot, Contents contents);
  void open_slab(int slab, int group, Contents contents);
  Taken take_in(int slab, int place);
  void free_slab(int slab, int list);
  void pin_slab(int group, Slot slot, int change);
  void requeue(int index);

  int64_t slab_bytes_;
  std::vector<int> per_slab_;
  bool uniform_;  // One page a slab in every group: such a pool needs no slab records.
  bool partitioned_, tracks_;
  int first_, fresh_, bound_;
  std::vector<int> base_;  // By group: the slabs of the partitions before its own.
  // Empty slabs, by the group that last had them; then those that are zero, and the torn.
  std::vector<Stack<int>> free_;
  int zero_list_;
  std::vector<Stack<int>> retired_;  // The same, of those past the bound.
  std::vector<int> claimed_;
  std::vector<int64_t> used_;
  // By slab. A row has room for the group with the most pages.
  Table<int, PageId> owners_;
  Table<int, Contents> contents_;                     // Of its free slots.
  Table<int, Slab> slabs_;                            // Slab i is at i + 1, since 0 ends a queue.
  std::vector<std::array<Queue<int>, 2>> with_room_;  // By group: unclaimed, claimed.
};

}  // namespace kvflow
