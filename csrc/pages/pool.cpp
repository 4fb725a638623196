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
      retired_(free_.size()),
      claimed_(per_slab_.size()),
      used_(per_slab_.size()),
      owners_(std::ranges::max(per_slab_)),
      contents_(std::ranges::max(per_slab_)),
      with_room_(per_slab_.size()) {
  for (int group = 0; group < std::ssize(geometry.partitions); ++group) {
    base_[group + 1] = base_[group] + geometry.partitions[group] - 1;
    for (int slab = base_[group + 1]; slab > base_[group]; --slab) {
      owners_.cover(slab);
      owners_[slab] = kNoPage;
      free_[group].push(slab);
    }
  }
}

void Pool::prepare(int slabs) {
  if (partitioned_) return;
  owners_.prepare(slabs);
  if (!uniform_) contents_.prepare(slabs), slabs_.prepare(slabs);
}

int Pool::pop_written() {
  for (int list = free_.size(); list--;) {
    if (list != zero_list_ && !free_[list].empty()) return pop(list);
  }
  return -1;
}

void Pool::cover(int slab) {
  owners_.cover(slab);
  if (!uniform_) contents_.cover(slab), slabs_.cover(slab + 1);
}

int Pool::take_fresh() {
  cover(fresh_);
  if (!uniform_) slabs_[fresh_ + 1] = {};
  return fresh_++;
}

void Pool::open_slab(int index, int group, Contents contents) {
  Slab& slab = slabs_[index + 1];
  slab.group = group;
  slab.lowest_free = 0;
  std::fill_n(owners_.row(index), per_slab_[group], kNoPage);
  if (contents != Contents::kOwn || !tracks_)
    std::fill_n(contents_.row(index), per_slab_[group], contents);
}

Taken Pool::take_in(int index, int place) {
  Slab& slab = slabs_[index + 1];
  ++slab.used, ++used_[slab.group];
  slab.lowest_free += place == slab.lowest_free;
  requeue(index + 1);
  return {index * per_slab_[slab.group] + place, contents_.row(index)[place]};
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
  while (owners_.row(index)[slab.lowest_free] != kNoPage) ++slab.lowest_free;
  return take_in(index, slab.lowest_free);
}

size_t Pool::ready_slots(int group, size_t most) const {
  if (per_slab_[group] == 1) {
    if (const std::span own = free_[own_list(group)].items(); !own.empty()) {
      const auto top = own.rbegin(), end = top + std::min(own.size(), most);
      auto foreign = [&](int slab) { return empty_contents(slab) == Contents::kForeign; };
      return (uniform_ ? end : std::find_if(top, end, foreign)) - top;
    }
    return free_[zero_list_].empty() ? std::clamp<int64_t>(bound_ - fresh_, 0, most) : 0;
  }
  const int index = with_room_[group][1].front;
  if (!index) return 0;
  const Slab& slab = slabs_[index];
  const int last = std::min<int64_t>(per_slab_[group], slab.lowest_free + most);
  int end = slab.lowest_free;
  while (end < last && owners_.row(index - 1)[end] == kNoPage &&
         contents_.row(index - 1)[end] != Contents::kForeign)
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
  for (int place = slot % per_slab_[group] + 1; place < per_slab_[group]; ++place) {
    if (owners_.row(index)[place] == kNoPage && contents_.row(index)[place] == Contents::kForeign)
      return take_in(index, place).slot;
  }
  return kNoSlot;
}

void Pool::free_slab(int slab, int list) { (slab < bound_ ? free_ : retired_)[list].push(slab); }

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
  int index = slab_of(group, slot), place = slot % per_slab_[group];
  owners_.row(index)[place] = kNoPage;
  Slab& slab = slabs_[index + 1];
  slab.lowest_free = std::min(slab.lowest_free, place);
  const std::span held(contents_.row(index), per_slab_[group]);
  held[place] = contents;
  if (--slab.used == 0) {
    slab.group = -1;
    bool zero = std::ranges::count(held, Contents::kZero) == per_slab_[group];
    free_slab(index, zero ? zero_list_ : own_list(group));
  }
  requeue(index + 1);
}

int Pool::free_slabs(int partition) const {
  if (partitioned_) return free_[partition].size();
  int slabs = std::max(0, bound_ - fresh_);
  for (const Stack<int>& list : free_) slabs += list.size();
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
    owners_.row(slab_of(group, slot))[slot % per_slab_[group]] = owner;
}

void Pool::pin_slab(int group, Slot slot, int change) {
  int index = slab_of(group, slot) + 1;
  bool was_claimed = slabs_[index].pinned > 0;
  slabs_[index].pinned += change;
  if (was_claimed == (slabs_[index].pinned > 0)) return;
  if (index <= bound_) claimed_[group] += change;
  if (slabs_[index].queue) requeue(index);  // A full one is in no queue, claimed or not.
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
  return {owners_.row(slab), size_t(group_of(slab) < 0 ? 0 : per_slab_[group_of(slab)])};
}

// A retired slab keeps its list, since its memory may never have been unmapped.
void Pool::set_bound(int bound, const std::vector<int>& more_claimed) {
  const auto [low, high] = std::minmax({bound, std::exchange(bound_, bound)});
  std::ranges::transform(claimed_, more_claimed, claimed_.begin(), std::plus());
  for (int list = 0; list < std::ssize(free_); ++list) {
    Stack<int>&from = (bound == low ? free_ : retired_)[list],
    &to = (bound == low ? retired_ : free_)[list];
    if (to.empty() && (bound == low ? low <= first_ : high >= fresh_))  // As in sleep.
      from.swap(to);
    else
      from.move_to(to, [low, high](int slab) { return slab < low || high <= slab; });
  }
  for (int slab = low; slab < std::min(high, fresh_) && !uniform_; ++slab) requeue(slab + 1);
}

void Pool::audit() const {
  size_t empty = 0;
  for (int slab = first_; slab < fresh_; ++slab) {
    auto used = std::ranges::count_if(owners(slab), [](PageId id) { return id != kNoPage; });
    check(uniform_ || used == slabs_[slab + 1].used, "a slab's count of pages is wrong");
    empty += used == 0;
  }
  for (size_t list = 0; list < free_.size(); ++list)
    empty -= free_[list].size() + retired_[list].size();
  check(!empty, "an empty slab is missing from the free list");
}

}  // namespace kvflow
