#include "pages/allocator.h"

#include <ranges>

namespace kvflow {
namespace {

// Eviction order alone could empty the cache before it empties a slab. After this many slabs' worth
// of other groups' pages, the next victim's neighbours go with it. Spare pages do not count.
constexpr int kPatientSlabs = 8;
// At most one slab in this many is taken from the cache to be kept zeroed.
constexpr int kZeroedShare = 64;

}  // namespace

// Sends a slab's unused pages on their way. Returns whether any has gone.
bool Allocator::empty_slab(int slab) {
  bool evicted = false;
  for (const PageId& id : pages_.pools[kDevice].owners(slab)) {
    if (id == kNoPage) continue;
    pages_.demote(id);
    if (pages_[id].stage[kDevice] != Stage::kClean) continue;
    pages_.evict(id, kDevice);
    evicted = true;
  }
  return evicted;
}

bool Allocator::make_room(int group, int64_t wanted_bytes, int64_t& foreign_bytes) {
  const Pool& pool = pages_.pools[kDevice];
  // Another partition's pages are only demoted. They stay cached until it wants their slots.
  const int partition = pool.partition_of(group);
  const Leaving& leaving = pages_.leaving(partition);
  // Pages that a slow store is reading are not worth waiting for.
  int64_t awaited = std::max(wanted_bytes, pool.slab_bytes()) +
                    (pages_.write_queue.shedding ? transfers_.storing_bytes() : 0);
  while (leaving.clean.empty()) {
    PageId next = leaving.unready_bytes < awaited ? pages_.policy->victim(kDevice) : kNoPage;
    if (next != kNoPage) {
      if (pool.uniform() && !pages_.has_host() && !pages_.write_queue.enabled &&
          !pages_[next].busy && pool.partition_of(pages_[next].group) == partition) {
        // There is nothing to wait for.
        pages_.evict_run(next, ceil_div(wanted_bytes, pages_.bytes(next)));
        return true;
      }
      pages_.demote(next);
      continue;
    }
    write_dirty();
    if (leaving.clean.empty()) return false;
  }
  PageId id = leaving.clean.front;
  const Page& page = pages_[id];
  if (!pool.uniform() && page.group != group && !pages_.policy->is_spare(id)) {
    foreign_bytes += pages_.bytes(id);
    int slab = pool.slab_of(page.group, page.slot);
    if (foreign_bytes > kPatientSlabs * pool.slab_bytes() && !pool.pinned_in(slab))
      return empty_slab(slab);
  }
  pages_.evict(id, kDevice);
  return true;
}

// The group may claim no further slab, so the victim is the oldest page beside a pinned one.
bool Allocator::make_room_in_claimed(int group, int64_t wanted_bytes) {
  const Pool& pool = pages_.pools[kDevice];
  int slabs = std::min(pool.slabs_touched(), pool.bound());
  int& slab = claimed_cursor_[group];
  for (int tried = 0; tried < slabs && wanted_bytes > 0; ++tried, ++slab) {
    if (slab < pool.first() || slab >= slabs) slab = pool.first();
    if (pool.group_of(slab) != group || pool.pinned_in(slab) % pool.per_slab(group) == 0) continue;
    std::vector<PageId> unused;
    for (PageId id : pool.owners(slab)) {
      if (pages_[id].stage[kDevice] != Stage::kNone) unused.push_back(id);
    }
    // Later slots break ties, since they hold a request's later blocks.
    std::ranges::sort(unused, {}, [&](PageId id) {
      const Page& page = pages_[id];
      return std::tuple(!page.leaving, page.priority, page.used_at, -page.slot);
    });
    for (PageId id : unused) {
      pages_.demote(id);
      if (pages_[id].stage[kDevice] == Stage::kClean) {
        pages_.evict(id, kDevice);
        return true;
      }
      if ((wanted_bytes -= pages_.bytes(id)) <= 0) break;
    }
    if (wanted_bytes <= 0) break;
  }
  bool had_dirty = !pages_.leaving(0).dirty.empty();
  write_dirty();
  return had_dirty && pages_.leaving(0).dirty.empty();
}

Taken Allocator::find_slot(int group, int64_t wanted_bytes, bool promised) {
  Pool& pool = pages_.pools[kDevice];
  int64_t foreign_bytes = 0;
  bool may_claim = pool.per_slab(group) == 1 || !promised || pages_.ledger.may_claim(group);
  // Even a search that fails may have pruned the tree for host slots, which frees device slots too.
  for (bool progress = true;;) {
    if (Taken taken = pool.take(group, may_claim); taken.slot != kNoSlot || !progress) return taken;
    if (promised && transfers_.zeroing_bytes() >= wanted_bytes) return {};  // Room is on its way.
    progress = may_claim ? make_room(group, wanted_bytes, foreign_bytes)
                         : make_room_in_claimed(group, wanted_bytes);
  }
}

bool Allocator::allocate(std::span<const Wanted> wanted, std::vector<PageId>& fresh,
                         bool promised) {
  int64_t wanted_bytes = 0;
  size_t total = 0;
  for (auto [group, pages] : wanted)
    total += pages, wanted_bytes += pages * pages_.layout.groups[group].page_bytes;
  fresh.resize(total);
  any_foreign_ = false;
  auto next = fresh.begin();
  for (auto [group, pages] : wanted) {
    for (const auto end = next + pages; next != end;) {
      size_t made = pages_.create_in_free_slots(group, {next, end});
      if (!made) {
        const Taken taken = find_slot(group, wanted_bytes, promised);
        if (taken.slot == kNoSlot) {
          while (next != fresh.begin()) give_back_unused(*--next);
          return false;
        }
        *next = pages_.create(group, taken), made = 1;
        any_foreign_ |= taken.contents == Contents::kForeign;
      }
      next += made;
      wanted_bytes -= made * pages_.layout.groups[group].page_bytes;
    }
  }
  pages_.policy->allocated(fresh);
  if (!any_foreign_) return true;
  // The rest of a slab that has changed group will be wanted next.
  for (PageId id : fresh) {
    if (pages_[id].foreign) zero_spares_after(pages_[id].group, pages_[id].slot);
  }
  return true;
}

bool Allocator::allocate_readable(std::span<const Wanted> wanted, std::vector<PageId>& fresh) {
  if (!allocate(wanted, fresh)) return false;
  if (!any_foreign_) return true;
  for (PageId id : fresh | std::views::reverse) {
    if (pages_[id].foreign)
      transfers_.zero(id, true);
    else
      give_back_unused(id);
  }
  return false;
}

// A zero slot stays zero. Otherwise two groups could take it from each other on every attempt.
void Allocator::give_back_unused(PageId id) {
  pages_[id].spare = pages_[id].was_zero;
  pages_.unpin(id);
}

void Allocator::zero_spares_after(int group, Slot slot) {
  while ((slot = pages_.pools[kDevice].take_foreign_after(group, slot)) != kNoSlot)
    transfers_.zero(pages_.create(group, {slot, Contents::kForeign}), true);
}

// Keeps some empty slabs zeroed, so that a reserve seldom waits when a slab changes group.
void Allocator::zero_ahead() {
  Pool& pool = pages_.pools[kDevice];
  const int64_t slab = pool.slab_bytes();
  const int64_t goal =
      std::min<int64_t>(write_ahead_bytes_ / slab, pool.bound() / kZeroedShare) * slab;
  auto ready = [&] { return pool.zero_slabs() * slab + transfers_.zeroing_bytes(); };
  if (ready() >= goal * 3 / 4) return;  // Many steps' single pages make one batch.
  const int group = std::ranges::min(std::views::iota(0, pages_.layout.size()), {},
                                     [&](int one) { return pool.per_slab(one); });
  while (ready() < goal) {
    if (Slot slot = pool.take_written(group); slot != kNoSlot) {
      transfers_.zero(pages_.create(group, {slot, Contents::kForeign}), true);
      zero_spares_after(group, slot);
      continue;
    }
    // Where pages are scattered, evicting them empties no slab, and is not worth going on with.
    int64_t foreign_bytes = 0;
    if (pool.free_bytes() >= 2 * goal || !make_room(group, slab, foreign_bytes)) return;
  }
}

bool Allocator::write_to_host(PageId id) {
  int group = pages_[id].group;
  pages_.mark_busy(id, kDevice, 1);  // Evicting from the host may prune this page's own node.
  Slot slot;
  while ((slot = pages_.pools[kHost].take(group, true).slot) == kNoSlot) {
    PageId victim = pages_.policy->victim(kHost);
    if (victim == kNoPage) break;
    pages_.evict(victim, kHost);
  }
  if (slot != kNoSlot) {
    pages_.give_host_slot(id, slot);
    transfers_.copy_to_host(id);
    return true;
  }
  pages_.mark_busy(id, kDevice, -1);
  return false;
}

bool Allocator::host_could_hold(std::span<const int64_t> pages) const {
  int64_t slabs = 0;
  for (int group = 0; group < pages_.layout.size(); ++group) {
    slabs +=
        ceil_div(pages_.pinned_on_host(group) + pages[group], pages_.pools[kHost].per_slab(group));
  }
  return slabs <= pages_.pools[kHost].bound();
}

void Allocator::write_dirty(bool patient) {
  for (int partition = 0; partition < pages_.pools[kDevice].partitions(); ++partition) {
    for (const Queue<PageId>& dirty = pages_.leaving(partition).dirty; !dirty.empty();) {
      PageId id = dirty.front;
      if (write_to_host(id) || id != dirty.front) continue;
      if (patient && transfers_.host_busy()) return;  // Their slots can be evicted once they end.
      pages_.set_written(id, true);
    }
  }
}

void Allocator::write_ahead(int partition) {
  const Pool& pool = pages_.pools[kDevice];
  const Leaving& leaving = pages_.leaving(partition);
  int64_t slab_bytes = pool.slab_bytes(), mark = write_ahead_bytes_;
  if (pool.partitioned()) {
    slab_bytes = pages_.layout.groups[partition].page_bytes;
    int64_t slabs = pool.partition_slabs(partition);
    int64_t unused = slabs - pages_.counters[kDevice][partition].in_use;
    mark = std::min(mark / pool.partitions(), std::min(slabs / 8, unused * 4 / 5) * slab_bytes);
  }
  const int64_t free_bytes = pool.free_slabs(partition) * slab_bytes;
  auto ready = [&] { return free_bytes + leaving.clean_bytes + leaving.unready_bytes; };
  if (ready() >= mark) return;
  // Going past the mark makes one batch out of many steps' single pages.
  for (PageId next; ready() < mark * 5 / 4 && (next = pages_.policy->victim(kDevice)) != kNoPage;)
    pages_.demote(next);
}

void Allocator::work_ahead() {
  const Pool& pool = pages_.pools[kDevice];
  if (pool.tracks() && pages_.layout.size() > 1) zero_ahead();
  if (!pages_.has_host()) return;
  for (int partition = 0; partition < pool.partitions(); ++partition) write_ahead(partition);
  write_dirty();
}

// In the policy's order, tails before heads. Only the last, as many as the host holds, are written.
// Returns whether none is left.
bool Allocator::demote_some(int most) {
  std::vector<PageId> order;
  PageId next;
  while ((next = pages_.policy->victim(kDevice)) != kNoPage && std::ssize(order) < most)
    pages_.demote(order.emplace_back(next));
  std::vector<int64_t> kept(pages_.layout.size());
  for (int group = 0; next != kNoPage && group < pages_.layout.size(); ++group) {
    const Counters& counted = pages_.counters[kDevice][group];
    kept[group] =
        std::max<int64_t>(0, pages_.pools[kDevice].used(group) - counted.in_use - counted.leaving);
  }
  for (PageId id : order | std::views::reverse) {
    kept[pages_[id].group] += !pages_[id].held_on_host;
    if (!host_could_hold(kept)) pages_.set_written(id, true);
  }
  return next == kNoPage;
}

void Allocator::set_limit(Tier tier, int slabs) {
  if (tier == kDevice) pages_.ledger.limit = slabs;
  Pool& pool = pages_.pools[tier];
  if (slabs == pool.bound()) return;
  std::vector<int> change(pages_.layout.size());  // In the slabs that each group has claimed.
  const auto [low, high] = std::minmax({slabs, pool.bound()});
  if (tier == kDevice && std::ranges::any_of(pages_.counters[kDevice], &Counters::in_use)) {
    for (int slab = low; slab < std::min(high, pool.slabs_touched()); ++slab) {
      auto owners = pool.owners(slab);
      auto pinned = std::ranges::find_if(owners, [&](PageId id) { return pages_[id].users > 0; });
      if (pinned != owners.end()) change[pages_[*pinned].group] += slabs == low ? -1 : 1;
    }
  }
  // Promises come first: the end stays in service until they fit without it.
  if (tier == kDevice && slabs == low && pages_.ledger.slack({}, change) < 0) return;
  vacating_[tier] = {pool.slabs_touched(), pool.slabs_touched()};
  bool had_host = pages_.has_host();
  pool.set_bound(slabs, change);
  if (pages_.has_host() != had_host) pages_.refile_leaving();
}

std::optional<bool> Allocator::vacate_end(Tier tier, int most) {
  Pool& pool = pages_.pools[tier];
  if (tier == kDevice) {
    set_limit(kDevice, pages_.ledger.limit);
    if (pool.bound() != pages_.ledger.limit) return false;
    if (pool.bound() <= pool.first() && !demote_some(most)) return write_dirty(), std::nullopt;
  }
  auto& [end, slab] = vacating_[tier];
  for (; slab > pool.bound() && most > 0; --most) {
    --slab;
    if (tier == kDevice) empty_slab(slab);
    bool empty = true;
    for (const PageId& id : pool.owners(slab)) {
      most -= id != kNoPage;
      if (tier == kHost && pages_[id].stage[kHost] == Stage::kRanked) pages_.evict(id, kHost);
      empty &= id == kNoPage;
    }
    if (empty && end == slab + 1) end = slab;
  }
  write_dirty();
  if (slab > pool.bound()) return std::nullopt;
  return (slab = end) <= pool.bound();
}

}  // namespace kvflow
