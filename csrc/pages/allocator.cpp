#include "pages/allocator.h"

#include <ranges>

namespace kvflow {
namespace {

// Eviction order alone could empty the cache before it empties a slab. After this many slabs' worth
// of other groups' pages, the next victim's neighbours go with it.
constexpr int kPatientSlabs = 8;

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
  // Pages that a slow store is reading are not worth waiting for.
  int64_t awaited = std::max(wanted_bytes, pool.slab_bytes()) +
                    (pages_.write_queue.shedding ? transfers_.storing_bytes() : 0);
  while (pages_.leaving().clean.empty()) {
    PageId next =
        pages_.leaving().unready_bytes < awaited ? pages_.policy->victim(kDevice) : kNoPage;
    if (next != kNoPage) {
      // A run's pages lie all over the books by the time that it is evicted.
      const Page& after = pages_[pages_[next].links[kDevice].next];
      __builtin_prefetch(&pages_[after.links[kDevice].next]);
      pages_.tree.prefetch(after.node);
      if (pool.uniform() && !pages_.has_host() && !pages_.write_queue.enabled &&
          !pages_[next].busy[kDevice]) {
        pages_.evict(next, kDevice);  // There is nothing to wait for.
        return true;
      }
      pages_.demote(next);
      continue;
    }
    write_dirty();
    if (pages_.leaving().clean.empty()) return false;
  }
  PageId id = pages_.leaving().clean.front;
  const Page& page = pages_[id];
  if (!pool.uniform() && page.group != group) {
    foreign_bytes += pages_.bytes(id);
    int slab = pool.slab_of(page.group, page.slot[kDevice]);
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
      return std::tuple(!page.leaving, page.priority, page.tick - pages_.tick - 1,
                        -page.slot[kDevice]);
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
  bool had_dirty = !pages_.leaving().dirty.empty();
  write_dirty();
  return had_dirty && pages_.leaving().dirty.empty();
}

Slot Allocator::find_slot(int group, int64_t wanted_bytes, bool promised) {
  Pool& pool = pages_.pools[kDevice];
  int64_t foreign_bytes = 0;
  bool may_claim = pool.per_slab(group) == 1 || !promised || pages_.ledger.may_claim(group);
  // Even a search that fails may have pruned the tree for host slots, which frees device slots too.
  for (bool progress = true;;) {
    if (Slot slot = pool.take(group, may_claim); slot != kNoSlot || !progress) return slot;
    progress = may_claim ? make_room(group, wanted_bytes, foreign_bytes)
                         : make_room_in_claimed(group, wanted_bytes);
  }
}

bool Allocator::allocate(std::span<const int> groups, std::vector<PageId>& fresh, bool promised) {
  int64_t wanted_bytes = 0;
  for (int group : groups) wanted_bytes += pages_.layout.groups[group].page_bytes;
  fresh.reserve(groups.size());
  for (int group : groups) {
    Slot slot = find_slot(group, wanted_bytes, promised);
    if (slot == kNoSlot) {
      for (PageId taken : fresh | std::views::reverse) pages_.unpin(taken);
      return false;
    }
    fresh.push_back(pages_.create(group, slot));
    wanted_bytes -= pages_.layout.groups[group].page_bytes;
  }
  pages_.policy->allocated(fresh);
  return true;
}

bool Allocator::write_to_host(PageId id) {
  int group = pages_[id].group;
  pages_.mark_busy(id, kDevice, 1);  // Evicting from the host may prune this page's own node.
  Slot slot;
  while ((slot = pages_.pools[kHost].take(group, true)) == kNoSlot) {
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
  while (!pages_.leaving().dirty.empty()) {
    PageId id = pages_.leaving().dirty.front;
    if (write_to_host(id) || id != pages_.leaving().dirty.front) continue;
    if (patient && transfers_.host_busy()) return;  // Their slots can be evicted once they end.
    pages_[id].written = true;
    pages_.refile(id);
  }
}

void Allocator::work_ahead() {
  if (!pages_.has_host()) return;
  const Pool& pool = pages_.pools[kDevice];
  auto ready = [&] {
    return pool.free_slabs() * pool.slab_bytes() + pages_.leaving().clean_bytes +
           pages_.leaving().unready_bytes;
  };
  if (ready() < write_ahead_bytes_) {
    // Going past the mark makes one batch out of many steps' single pages.
    for (PageId next; ready() < write_ahead_bytes_ * 5 / 4 &&
                      (next = pages_.policy->victim(kDevice)) != kNoPage;)
      pages_.demote(next);
  }
  write_dirty();
}

void Allocator::set_limit(Tier tier, int slabs) {
  if (tier == kDevice) pages_.ledger.limit = slabs;
  Pool& pool = pages_.pools[tier];
  if (slabs == pool.bound()) return;
  std::vector<int> claimed(pages_.layout.size());
  if (tier == kDevice) {
    for (int slab = pool.first(); slab < std::min(slabs, pool.slabs_touched()); ++slab) {
      auto owners = pool.owners(slab);
      auto pinned = std::ranges::find_if(owners, [&](PageId id) { return pages_[id].users > 0; });
      if (pinned != owners.end()) ++claimed[pages_[*pinned].group];
    }
    std::vector<int> change = claimed;
    for (int group = 0; group < pages_.layout.size(); ++group) change[group] -= pool.claimed(group);
    // Promises come first: the end stays in service until they fit without it.
    if (slabs < pool.bound() && pages_.ledger.slack({}, change) < 0) return;
  }
  bool had_host = pages_.has_host();
  pool.set_bound(slabs, claimed);
  if (pages_.has_host() != had_host) pages_.refile_leaving();
}

bool Allocator::vacate_end(Tier tier) {
  Pool& pool = pages_.pools[tier];
  if (tier == kDevice) {
    set_limit(kDevice, pages_.ledger.limit);
    if (pool.bound() != pages_.ledger.limit) return false;
  }
  bool empty = true;
  for (int slab = pool.slabs_touched() - 1; slab >= pool.bound(); --slab) {
    if (tier == kDevice) empty_slab(slab);
    for (const PageId& id : pool.owners(slab)) {
      if (tier == kHost && pages_[id].stage[kHost] == Stage::kRanked) pages_.evict(id, kHost);
      empty &= id == kNoPage;
    }
  }
  write_dirty();
  return empty;
}

}  // namespace kvflow
