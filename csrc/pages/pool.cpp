#include "pages/pool.h"

#include <utility>

namespace kvflow {

Pool::Pool(const Geometry& geometry, int first, bool tracks)
    : slab_bytes_(geometry.slab_bytes),
      per_slab_(geometry.pages_per_slab),
      uniform_(std::ranges::all_of(per_slab_, [](int pages) { return pages == 1; })),
      partitioned_(!geometry.partitions.empty()),
      tracks_(tracks && !partitioned_),
      first_(first),
      fresh_(partitioned_ ? geometry.slabs : first),
      bound_(geometry.slabs),
      base_(per_slab_.size() + 1),
      free_(per_slab_.size() + 2),
      zero_list_(per_slab_.size()),
      claimed_(per_slab_.size()),
      used_(per_slab_.size()),
      with_room_(per_slab_.size()) {
  for (int group = 0; group < std::ssize(geometry.partitions); ++group) {
    base_[group + 1] = base_[group] + geometry.partitions[group] - 1;
    for (int slab = base_[group + 1]; slab > base_[group]; --slab) {
      owners_.cover(slab);
      owners_[slab] = kNoPage;
      free_[group].push_back(slab);
    }
  }
}

int Pool::pop_written() {
  for (int list = free_.size(); list--;) {
    if (list != zero_list_ && !free_[list].empty()) return pop(list);
  }
  return -1;
}

int Pool::take_fresh() {
  if (uniform_)
    owners_.cover(fresh_);
  else
    slabs_.resize(fresh_ + 2);
  return fresh_++;
}

void Pool::open_slab(int index, int group, Contents contents) {
  Slab& slab = slabs_[index + 1];
  slab.group = group;
  slab.lowest_free = 0;
  slab.owners.assign(per_slab_[group], kNoPage);
  if (contents != Contents::kOwn || !tracks_) slab.contents.assign(per_slab_[group], contents);
}

Taken Pool::take_in(int index, int place) {
  Slab& slab = slabs_[index + 1];
  ++slab.used, ++used_[slab.group];
  slab.lowest_free += place == slab.lowest_free;
  requeue(index + 1);
  return {index * per_slab_[slab.group] + place, slab.contents[place]};
}

Taken Pool::take_in_slabs(int group, bool may_claim) {
  int index = with_room_[group][1].front - 1;
  if (index < 0 && may_claim) index = with_room_[group][0].front - 1;
  if (index < 0 && may_claim) {
    auto [taken, contents] = take_slab(group);
    if ((index = taken) >= 0) open_slab(index, group, contents);
  }
  if (index < 0) return {};
  Slab& slab = slabs_[index + 1];
  while (slab.owners[slab.lowest_free] != kNoPage) ++slab.lowest_free;
  return take_in(index, slab.lowest_free);
}

size_t Pool::ready_slots(int group, size_t most) const {
  if (uniform_) {
    if (size_t own = free_[own_list(group)].size()) return std::min(own, most);
    return free_[zero_list_].empty() ? std::clamp<int64_t>(bound_ - fresh_, 0, most) : 0;
  }
  const int index = with_room_[group][1].front;
  if (!index) return 0;
  const Slab& slab = slabs_[index];
  const int last = std::min<int64_t>(per_slab_[group], slab.lowest_free + most);
  int end = slab.lowest_free;
  while (end < last && slab.owners[end] == kNoPage && slab.contents[end] != Contents::kForeign)
    ++end;
  return end - slab.lowest_free;
}

Slot Pool::take_written(int group) {
  int slab = pop_written();
  if (slab < 0) return kNoSlot;
  if (uniform_) return ++used_[group], slab;
  open_slab(slab, group, Contents::kForeign);
  return take_in(slab, 0).slot;
}

Slot Pool::take_foreign_after(int group, Slot slot) {
  if (uniform_) return kNoSlot;
  const int index = slab_of(group, slot);
  const Slab& slab = slabs_[index + 1];
  for (int place = slot % per_slab_[group] + 1; place < per_slab_[group]; ++place) {
    if (slab.owners[place] == kNoPage && slab.contents[place] == Contents::kForeign)
      return take_in(index, place).slot;
  }
  return kNoSlot;
}

void Pool::free_slab(int slab, int list) {
  if (slab < bound_)
    free_[list].push_back(slab);
  else
    retired_.emplace_back(slab, list);
}

void Pool::give_back(int group, Slot slot, Contents contents) {
  --used_[group];
  if (!tracks_) contents = Contents::kOwn;
  if (!uniform_) return give_back_to_slab(group, slot, contents);
  int list =
      contents == Contents::kOwn ? own_list(group) : zero_list_ + (contents == Contents::kForeign);
  owners_[slot + base_[group]] = kNoPage;
  free_slab(slot + base_[group], list);
}

void Pool::give_back_to_slab(int group, Slot slot, Contents contents) {
  set_owner(group, slot, kNoPage);
  int index = slab_of(group, slot), place = slot % per_slab_[group];
  Slab& slab = slabs_[index + 1];
  slab.lowest_free = std::min(slab.lowest_free, place);
  slab.contents[place] = contents;
  if (--slab.used == 0) {
    slab.group = -1;
    bool zero = std::ranges::count(slab.contents, Contents::kZero) == per_slab_[group];
    free_slab(index, zero ? zero_list_ : own_list(group));
  }
  requeue(index + 1);
}

int Pool::free_slabs(int partition) const {
  if (partitioned_) return free_[partition].size();
  int slabs = std::max(0, bound_ - fresh_);
  for (const std::vector<int>& list : free_) slabs += list.size();
  return slabs;
}

int64_t Pool::free_bytes() const {
  int64_t bytes = (bound_ - first_) * slab_bytes_;
  for (int group = 0; group < std::ssize(used_); ++group) bytes -= used_[group] * stride(group);
  return bytes;
}

void Pool::set_owner(int group, Slot slot, PageId owner) {
  if (uniform_)
    owners_[slot + base_[group]] = owner;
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
  // A retired slab keeps its list, since its memory may never have been unmapped.
  std::vector<int> lists(fresh_, -1);
  for (auto [slab, list] : std::exchange(retired_, {})) lists[slab] = list;
  for (int list = 0; list < std::ssize(free_); ++list) {
    while (!free_[list].empty()) lists[pop(list)] = list;
  }
  for (int slab = fresh_ - 1; slab >= first_; --slab) {
    if (lists[slab] >= 0) free_slab(slab, lists[slab]);
    if (!uniform_) requeue(slab + 1);
  }
}

void Pool::audit() const {
  size_t empty = 0;
  for (int slab = first_; slab < fresh_; ++slab) {
    auto used = std::ranges::count_if(owners(slab), [](PageId id) { return id != kNoPage; });
    check(uniform_ || used == slabs_[slab + 1].used, "a slab's count of pages is wrong");
    empty += used == 0;
  }
  for (const std::vector<int>& list : free_) empty -= list.size();
  check(empty == retired_.size(), "an empty slab is missing from the free list");
}

}  // namespace kvflow
