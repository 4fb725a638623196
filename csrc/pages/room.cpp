// Finding room for a page: eviction, writing down, and changing a tier's size.
#include <utility>

#include "pages/pages.h"

namespace kvflow {
namespace {

// Eviction order alone could empty the cache before it empties a slab. After this many slabs' worth
// of other groups' pages, the next victim's neighbours go with it.
constexpr int kPatientSlabs = 8;
constexpr Page kBlankPage;

}  // namespace

void Pages::demote(PageId id) {
  Page& page = pages_[id];
  if (page.place[kDevice] != Place::kRanked) return;
  page.leaving = true;
  move(id, kHost, Place::kNone);  // A host copy is about to matter, so it is ranked anew.
  refile(id);
}

void Pages::count_eviction(const Page& page, Tier tier) {
  Counters& counted = counters[tier][page.group];
  ++counted.evictions;
  counted.eviction_age += now - page.used_at;
}

void Pages::evict(PageId id, Tier tier) {
  Page& page = pages_[id];
  count_eviction(page, tier);
  free_slot(id, tier);
  if (page.on_device() || page.slot[kHost] != kNoSlot)
    refile(id);
  else
    withdraw(id, Removal::kEvicted);
}

void Pages::drop_device_copy(PageId id) {
  const Page& page = pages_[id];
  if (page.on_device() && page.on_host() && !page.users && !page.busy[kDevice]) evict(id, kDevice);
}

// Sends a slab's unused pages on their way. Returns whether any has gone.
bool Pages::empty_slab(int slab) {
  bool evicted = false;
  for (const PageId& id : pools_[kDevice].owners(slab)) {
    if (id == kNoPage) continue;
    demote(id);
    if (pages_[id].place[kDevice] != Place::kClean) continue;
    evict(id, kDevice);
    evicted = true;
  }
  return evicted;
}

bool Pages::make_room(int group, int64_t wanted_bytes, int64_t& foreign_bytes) {
  const Pool& pool = pools_[kDevice];
  // Pages that a slow store is reading are not worth waiting for.
  int64_t awaited = std::max(wanted_bytes, pool.slab_bytes()) + (shedding_ ? storing_bytes_ : 0);
  while (clean_.empty()) {
    PageId next = unready_bytes_ < awaited ? orders_[kDevice]->victim() : kNoPage;
    if (next != kNoPage) {
      // A run's pages lie all over the books by the time that it is evicted.
      const Page& after = pages_[pages_[next].links[kDevice].next];
      __builtin_prefetch(&pages_[after.links[kDevice].next]);
      tree.prefetch(after.node);
      if (pool.uniform() && !has_host() && !stores_ && !pages_[next].busy[kDevice]) {
        evict(next, kDevice);  // There is nothing to wait for.
        return true;
      }
      demote(next);
      continue;
    }
    write_dirty();
    if (clean_.empty()) return false;
  }
  PageId id = clean_.front;
  const Page& page = pages_[id];
  if (!pool.uniform() && page.group != group) {
    foreign_bytes += bytes(id);
    int slab = pool.slab_of(page.group, page.slot[kDevice]);
    if (foreign_bytes > kPatientSlabs * pool.slab_bytes() && !pool.pinned_in(slab))
      return empty_slab(slab);
  }
  evict(id, kDevice);
  return true;
}

// The group may claim no further slab, so the victim is the oldest page beside a pinned one.
bool Pages::make_room_in_claimed(int group, int64_t wanted_bytes) {
  const Pool& pool = pools_[kDevice];
  int slabs = std::min(pool.slabs_touched(), pool.bound());
  int& slab = claimed_cursor_[group];
  for (int tried = 0; tried < slabs && wanted_bytes > 0; ++tried, ++slab) {
    if (slab < pool.first() || slab >= slabs) slab = pool.first();
    if (pool.group_of(slab) != group || pool.pinned_in(slab) % pool.per_slab(group) == 0) continue;
    std::vector<PageId> unused;
    for (PageId id : pool.owners(slab)) {
      if (pages_[id].place[kDevice] != Place::kNone) unused.push_back(id);
    }
    // Later slots break ties, since they hold a request's later blocks.
    std::ranges::sort(unused, {}, [&](PageId id) {
      const Page& page = pages_[id];
      return std::tuple(!page.leaving, page.priority, page.tick - tick - 1, -page.slot[kDevice]);
    });
    for (PageId id : unused) {
      demote(id);
      if (pages_[id].place[kDevice] == Place::kClean) {
        evict(id, kDevice);
        return true;
      }
      if ((wanted_bytes -= bytes(id)) <= 0) break;
    }
    if (wanted_bytes <= 0) break;
  }
  bool had_dirty = !dirty_.empty();
  write_dirty();
  return had_dirty && dirty_.empty();
}

PageId Pages::allocate(int group, int64_t wanted_bytes, bool promised) {
  Pool& pool = pools_[kDevice];
  PageId id = ids_.take();
  pages_.cover(id);
  pages_[id] = kBlankPage;
  if (adaptive) adaptive->allocated(id);
  int64_t foreign_bytes = 0;
  bool may_claim = pool.per_slab(group) == 1 || !promised || ledger.may_claim(group);
  Slot slot;
  while ((slot = pool.take(group, may_claim, id)) == kNoSlot) {
    if (may_claim ? make_room(group, wanted_bytes, foreign_bytes)
                  : make_room_in_claimed(group, wanted_bytes))
      continue;
    // Finding host slots can prune the tree, which frees device slots too.
    if ((slot = pool.take(group, may_claim, id)) != kNoSlot) break;
    ids_.give_back(id);
    return kNoPage;
  }
  Page& page = pages_[id];
  page.live = true;
  page.group = group;
  page.slot[kDevice] = slot;
  page.users = 1;
  pool.pin(group, slot);
  ++in_use_[kDevice][group];
  return id;
}

void Pages::move_slot(PageId blank, PageId id) {
  Page& page = pages_[id];
  page.slot[kDevice] = std::exchange(pages_[blank].slot[kDevice], kNoSlot);
  pools_[kDevice].set_owner(page.group, page.slot[kDevice], id);
  pages_[blank].users = 0;
  refile(blank);
}

bool Pages::write_to_host(PageId id) {
  int group = pages_[id].group;
  mark_busy(id, kDevice, 1);  // Evicting from the host may prune this page's own node.
  Slot slot;
  while ((slot = pools_[kHost].take(group, true, id)) == kNoSlot) {
    PageId victim = orders_[kHost]->victim();
    if (victim == kNoPage) break;
    evict(victim, kHost);
  }
  if (slot != kNoSlot) {
    Page& page = pages_[id];
    page.slot[kHost] = slot;
    page.written = page.writing = true;
    in_use_[kHost][group] += used(page, kHost);
    mark_busy(id, kHost, 1);
    enqueue(Job::kDeviceToHost, id, id);
    return true;
  }
  mark_busy(id, kDevice, -1);
  return false;
}

bool Pages::host_could_hold(std::span<const int64_t> pages) const {
  int64_t slabs = 0;
  for (size_t group = 0; group < groups.size(); ++group) {
    slabs += ceil_div(held_[group] + pages[group], pools_[kHost].per_slab(group));
  }
  return slabs <= pools_[kHost].bound();
}

void Pages::write_dirty(bool patient) {
  while (!dirty_.empty()) {
    PageId id = dirty_.front;
    if (write_to_host(id) || id != dirty_.front) continue;
    if (patient && host_transfers_) return;  // Their slots can be evicted once they end.
    pages_[id].written = true;
    refile(id);
  }
}

void Pages::write_ahead() {
  if (!has_host()) return;
  const Pool& pool = pools_[kDevice];
  auto ready = [&] {
    return pool.free_slabs() * pool.slab_bytes() + clean_bytes_ + unready_bytes_;
  };
  if (ready() < write_ahead_bytes_) {
    // Going past the mark makes one batch out of many steps' single pages.
    for (PageId next;
         ready() < write_ahead_bytes_ * 5 / 4 && (next = orders_[kDevice]->victim()) != kNoPage;)
      demote(next);
  }
  write_dirty();
}

void Pages::set_limit(Tier tier, int slabs) {
  if (tier == kDevice) ledger.limit = slabs;
  Pool& pool = pools_[tier];
  if (slabs == pool.bound()) return;
  std::vector<int> claimed(groups.size());
  if (tier == kDevice) {
    for (int slab = pool.first(); slab < std::min(slabs, pool.slabs_touched()); ++slab) {
      auto owners = pool.owners(slab);
      auto pinned = std::ranges::find_if(owners, [&](PageId id) { return pages_[id].users > 0; });
      if (pinned != owners.end()) ++claimed[pages_[*pinned].group];
    }
    std::vector<int> change = claimed;
    for (size_t group = 0; group < groups.size(); ++group) change[group] -= pool.claimed(group);
    // Promises come first: the end stays in service until they fit without it.
    if (slabs < pool.bound() && ledger.slack({}, change) < 0) return;
  }
  bool had_host = has_host();
  pool.set_bound(slabs, claimed);
  if (has_host() == had_host) return;
  // Whether a page that is leaving the device must be written first has changed.
  std::vector<PageId> leaving;
  for (const Queue<PageId>* queue : {&dirty_, &waiting_, &clean_}) {
    for (PageId id = queue->front; id != kNoPage; id = pages_[id].links[kDevice].next)
      leaving.push_back(id);
  }
  for (PageId id : leaving) refile(id);
}

bool Pages::vacate(Tier tier) {
  Pool& pool = pools_[tier];
  if (tier == kDevice) {
    set_limit(kDevice, ledger.limit);
    if (pool.bound() != ledger.limit) return false;
  }
  bool empty = true;
  for (int slab = pool.slabs_touched() - 1; slab >= pool.bound(); --slab) {
    if (tier == kDevice) empty_slab(slab);
    for (const PageId& id : pool.owners(slab)) {
      if (tier == kHost && pages_[id].place[kHost] == Place::kRanked) evict(id, kHost);
      empty &= id == kNoPage;
    }
  }
  write_dirty();
  return empty;
}

}  // namespace kvflow
