#include "pages/pool.h"

namespace kvflow {

Pool::Pool(const Geometry& geometry, int first)
    : slab_bytes_(geometry.slab_bytes),
      per_slab_(geometry.pages_per_slab),
      uniform_(std::ranges::all_of(per_slab_, [](int pages) { return pages == 1; })),
      first_(first),
      fresh_(first),
      bound_(geometry.slabs),
      claimed_(per_slab_.size()),
      used_(per_slab_.size()),
      with_room_(per_slab_.size()) {}

int Pool::take_slab() {
  if (!free_.empty()) {
    int slab = free_.back();
    free_.pop_back();
    return slab;
  }
  if (fresh_ >= bound_) return -1;
  if (uniform_)
    owners_.cover(fresh_);
  else
    slabs_.resize(fresh_ + 2);
  return fresh_++;
}

Slot Pool::take(int group, bool may_claim) {
  if (uniform_) {
    int slab = take_slab();
    if (slab < 0) return kNoSlot;
    ++used_[group];
    return slab;
  }
  int index = with_room_[group][1].front;
  if (!index && may_claim) index = with_room_[group][0].front;
  if (!index && may_claim && (index = take_slab() + 1)) {
    slabs_[index].group = group;
    slabs_[index].lowest_free = 0;
    slabs_[index].owners.assign(per_slab_[group], kNoPage);
  }
  if (!index) return kNoSlot;
  Slab& slab = slabs_[index];
  while (slab.owners[slab.lowest_free] != kNoPage) ++slab.lowest_free;
  ++slab.used, ++used_[group];
  requeue(index);
  return (index - 1) * per_slab_[group] + slab.lowest_free;
}

void Pool::give_back(int group, Slot slot) {
  set_owner(group, slot, kNoPage);
  --used_[group];
  if (uniform_) {
    if (slot < bound_) free_.push_back(slot);
    return;
  }
  int index = slab_of(group, slot) + 1;
  Slab& slab = slabs_[index];
  slab.lowest_free = std::min(slab.lowest_free, slot % per_slab_[group]);
  if (--slab.used == 0) {
    slab.group = -1;
    if (index <= bound_) free_.push_back(index - 1);
  }
  requeue(index);
}

void Pool::set_owner(int group, Slot slot, PageId owner) {
  if (uniform_)
    owners_[slot] = owner;
  else
    slabs_[slab_of(group, slot) + 1].owners[slot % per_slab_[group]] = owner;
}

void Pool::pin_slab(int group, Slot slot, int change) {
  int index = slab_of(group, slot) + 1;
  bool was_claimed = slabs_[index].pinned > 0;
  slabs_[index].pinned += change;
  if (was_claimed == (slabs_[index].pinned > 0)) return;
  if (index <= bound_) claimed_[group] += change;
  requeue(index);
}

void Pool::requeue(int index) {
  Slab& slab = slabs_[index];
  bool has_room = slab.group >= 0 && slab.used < per_slab_[slab.group] && index <= bound_;
  Queue<int>* queue = has_room ? &with_room_[slab.group][slab.pinned > 0] : nullptr;
  if (queue == slab.queue) return;
  auto links = [this](int at) -> Links<int>& { return slabs_[at].links; };
  if (slab.queue) slab.queue->erase(index, links);
  if (queue) queue->push(index, links);
  slab.queue = queue;
}

std::span<const PageId> Pool::owners(int slab) const {
  if (uniform_) return {&owners_[slab], 1};
  return slabs_[slab + 1].owners;
}

void Pool::set_bound(int bound, const std::vector<int>& claimed_below) {
  bound_ = bound;
  claimed_ = claimed_below;
  free_.clear();
  for (int slab = fresh_ - 1; slab >= first_; --slab) {
    bool empty = uniform_ ? owners_[slab] == kNoPage : slabs_[slab + 1].used == 0;
    if (empty && slab < bound_) free_.push_back(slab);
    if (!uniform_) requeue(slab + 1);
  }
}

void Pool::audit() const {
  size_t empty = 0;
  for (int slab = first_; slab < fresh_; ++slab) {
    auto used = std::ranges::count_if(owners(slab), [](PageId id) { return id != kNoPage; });
    check(uniform_ || used == slabs_[slab + 1].used, "a slab's count of pages is wrong");
    empty += used == 0 && slab < bound_;
  }
  check(empty == free_.size(), "an empty slab is missing from the free list");
}

}  // namespace kvflow
