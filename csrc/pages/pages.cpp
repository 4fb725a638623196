#include "pages/pages.h"

#include <ranges>
#include <utility>

namespace kvflow {

Pages::Pages(const Settings& settings)
    : groups(settings.groups),
      tree(settings.block_tokens, groups.size()),
      pools_{Pool(settings.device, 1), Pool(settings.host, 0)},
      ledger(pools_[kDevice], groups.size()),
      stores_(settings.stores),
      write_ahead_bytes_(settings.write_ahead_bytes),
      held_(groups.size()),
      claimed_cursor_(groups.size()) {
  // Beyond this the records are faulted in as they are needed.
  constexpr int64_t kPreparedTokens = 8 << 20;
  int64_t expected =
      int64_t{settings.device.slabs} * std::ranges::min(settings.device.pages_per_slab);
  expected = std::min(expected, kPreparedTokens / std::max(settings.block_tokens, 16));
  pages_.prepare(expected);
  tree.prepare(expected / groups.size());
  pages_[kNoPage] = Page{};
  pages_[kNoPage].slot[kDevice] = 0;
  if (settings.eviction == "adaptive")
    adaptive = std::make_unique<Adaptive>(*this, pages_, settings.block_tokens);
  for (Tier tier : {kDevice, kHost}) {
    orders_[tier] =
        adaptive ? adaptive->make_order(tier) : std::make_unique<LruOrder>(pages_, tier);
    counters[tier].resize(groups.size());
    in_use_[tier].resize(groups.size());
  }
  if (stores_) tree.start_keys();
}

bool Pages::used(const Page& page, Tier tier) {
  if (page.slot[tier] == kNoSlot) return false;
  return page.busy[tier] || (tier == kDevice ? page.users : page.holders);
}

// Called with -1 before a change to a page's references or slots, and with 1 after it.
void Pages::count_use(const Page& page, int change) {
  if (used(page, kDevice)) in_use_[kDevice][page.group] += change;
  if (used(page, kHost)) in_use_[kHost][page.group] += change;
}

void Pages::pin(PageId id) {
  Page& page = pages_[id];
  if (page.users++) {
    ledger.demand[page.group] -= groups[page.group].full();
    return;
  }
  if (page.on_device()) {
    pools_[kDevice].pin(page.group, page.slot[kDevice]);
    in_use_[kDevice][page.group] += !page.busy[kDevice];
  }
  page.leaving = page.written = false;
  if (only_cached_on_device(page))
    move(id, kDevice, Place::kNone);
  else
    refile(id);
}

void Pages::unpin(PageId id, Ticket fence) {
  Page& page = pages_[id];
  if (running(fence)) {
    transfers_[fence].pages.emplace_back(id, id);
    ++page.busy[kDevice];
  }
  if (--page.users) {
    ledger.demand[page.group] += groups[page.group].full();
    return;
  }
  if (page.on_device()) {
    pools_[kDevice].unpin(page.group, page.slot[kDevice]);
    in_use_[kDevice][page.group] -= !page.busy[kDevice];
  }
  touch(id);
}

void Pages::hold(PageId id) {
  Page& page = pages_[id];
  count_use(page, -1);
  held_[page.group] += page.holders++ == 0;
  count_use(page, 1);
  refile(id);
}

void Pages::unhold(PageId id) {
  Page& page = pages_[id];
  count_use(page, -1);
  held_[page.group] -= --page.holders == 0;
  count_use(page, 1);
  refile(id);
}

void Pages::mark_busy(PageId id, Tier tier, int change) {
  Page& page = pages_[id];
  count_use(page, -1);
  page.busy[tier] += change;
  count_use(page, 1);
  refile(id);
}

void Pages::touch(PageId id) {
  Page& page = pages_[id];
  move(id, kDevice, Place::kNone);
  move(id, kHost, Place::kNone);
  page.leaving = page.written = false;
  page.used_at = now;
  page.tick = tick;
  if (page.node != kNoNode) page.priority = tree[page.node].priority;
  if (only_cached_on_device(page))
    move(id, kDevice, page.users ? Place::kNone : Place::kRanked);
  else
    refile(id);
}

void Pages::set_written(PageId id, bool written) {
  if (!pages_[id].live) return;
  pages_[id].written = written;
  refile(id);
}

void Pages::set_priority(NodeId node, uint8_t priority) {
  if (std::exchange(tree[node].priority, priority) == priority) return;
  for (size_t group = 0; group < groups.size(); ++group) {
    if (PageId id = tree.page(node, group); id != kNoPage) touch(id);
  }
}

bool Pages::may_pin(PageId id) const {
  const Page& page = pages_[id];
  const Pool& pool = pools_[kDevice];
  if (!usable(id) || !page.on_device() || page.filling) return false;
  return pool.per_slab(page.group) == 1 ||
         pool.pinned_in(pool.slab_of(page.group, page.slot[kDevice])) ||
         ledger.may_claim(page.group);
}

// Losing any page of a leaf takes the others with it, so they wait for the stores together.
bool Pages::awaits_store(const Page& page) const {
  if (!stores_ || shedding_ || page.node == kNoNode) return false;
  for (size_t group = 0; group < groups.size(); ++group) {
    if (pages_[tree.page(page.node, group)].unstored) return true;
  }
  return false;
}

void Pages::unqueue_for_stores(PageId id, NodeId node) {
  if (!pages_[id].unstored) return;
  pages_[id].unstored = false;
  for (size_t group = 0; group < groups.size(); ++group) {
    if (PageId other = tree.page(node, group); other != kNoPage) refile(other);
  }
}

Place Pages::device_place(const Page& page) const {
  if (!page.on_device() || page.users || (page.node == kNoNode && !page.holders))
    return Place::kNone;
  if (!page.leaving) return Place::kRanked;
  if (page.filling) return Place::kWaiting;
  if (has_host() && page.slot[kHost] == kNoSlot && !page.written) return Place::kDirty;
  return page.busy[kDevice] || awaits_store(page) ? Place::kWaiting : Place::kClean;
}

void Pages::change_place(PageId id, Tier tier, Place place) {
  Place before = std::exchange(pages_[id].place[tier], place);
  auto queue = [&](Place at) -> Queue<PageId>& {
    return at == Place::kDirty ? dirty_ : at == Place::kWaiting ? waiting_ : clean_;
  };
  auto total = [&](Place at) -> int64_t& {
    return at == Place::kClean ? clean_bytes_ : unready_bytes_;
  };
  if (before == Place::kRanked) {
    orders_[tier]->erase(id);
  } else if (before != Place::kNone) {
    queue(before).erase(id, TierLinks{pages_, tier});
    total(before) -= bytes(id);
  }
  if (place == Place::kRanked) {
    orders_[tier]->insert(id);
  } else if (place != Place::kNone) {
    queue(place).push(id, TierLinks{pages_, tier});
    total(place) += bytes(id);
  }
}

void Pages::free_slot(PageId id, Tier tier) {
  Page& page = pages_[id];
  move(id, tier, Place::kNone);
  in_use_[tier][page.group] -= used(page, tier);
  pools_[tier].give_back(page.group, std::exchange(page.slot[tier], kNoSlot));
}

void Pages::refile(PageId id) {
  Page& page = pages_[id];
  bool wanted = page.node != kNoNode || page.holders;
  if (page.slot[kHost] != kNoSlot) {
    bool free = !page.holders && !page.busy[kHost] && (page.on_device() || !page.users);
    // A private page may be written again, so its host copy must not outlive its holder.
    if (free && !wanted)
      free_slot(id, kHost);
    else
      move(id, kHost, free ? Place::kRanked : Place::kNone);
  }
  move(id, kDevice, device_place(page));
  if (announcing_ && page.node != kNoNode && tree.whole(page.node)) {
    announce(id, (page.on_device() && !page.filling) << kDevice | page.on_host() << kHost);
  }
  if (wanted || page.users || page.busy[kDevice]) return;
  if (page.on_device()) free_slot(id, kDevice);
  if (page.busy[kHost]) return;
  page.live = page.unstored = false;
  ids_.give_back(id);
}

void Pages::publish(PageId id, NodeId node, Ticket written_by) {
  Page& page = pages_[id];
  if (PageId old = tree.page(node, page.group); old != kNoPage) detach(old, Removal::kObsolete);
  tree.page(node, page.group) = id;
  page.node = node;
  page.pending = written_by;
  page.used_at = now;
  if (stores_) queue_for_stores(id);
  if (announcing_) refile(id);
}

void Pages::detach(PageId id, Removal why) {
  Page& page = pages_[id];
  skipped_writes += page.unstored && why != Removal::kObsolete;
  if (why == Removal::kEvicted && !page.users && !page.holders) {
    for (Tier tier : {kDevice, kHost}) {
      if (page.slot[tier] != kNoSlot) count_eviction(page, tier);
    }
  }
  if (page.announced) announce(id, 0);
  NodeId node = std::exchange(page.node, kNoNode);
  tree.page(node, page.group) = kNoPage;
  unqueue_for_stores(id, node);
  refile(id);
}

void Pages::remove_leaf(NodeId node, Removal why) {
  for (size_t group = 0; group < groups.size(); ++group) {
    if (PageId id = tree.page(node, group); id != kNoPage) detach(id, why);
  }
  tree.remove(node);
}

void Pages::trim(NodeId node, Removal why) {
  while (node != kNoNode && !tree[node].children && !tree[node].sequences) {
    bool complete = true;
    for (size_t group = 0; group < groups.size(); ++group)
      complete &= tree.page(node, group) != kNoPage;
    if (complete) return;
    NodeId parent = tree[node].parent;
    remove_leaf(node, why);
    node = parent;
  }
}

void Pages::withdraw(PageId id, Removal why) {
  NodeId node = pages_[id].node;
  if (node == kNoNode) return;
  // Every hit below needs this page, unless a store can fill the hole.
  bool cuts_off = groups[pages_[id].group].full() && !stores_ && tree[node].children;
  detach(id, why);
  if (cuts_off) {
    std::vector<NodeId> below = tree.subtree(node);
    for (size_t i = below.size() - 1; i > 0; --i) {
      if (!tree[below[i]].children && !tree[below[i]].sequences) remove_leaf(below[i], why);
    }
  }
  trim(node, why);
}

void Pages::clear() {
  bool announcing = announcing_;
  stop_events();  // Subscribers hear of it as one event.
  for (NodeId root : tree.roots()) {
    std::vector<NodeId> nodes = tree.subtree(root);
    for (NodeId node : nodes | std::views::reverse) remove_leaf(node, Removal::kObsolete);
  }
  unstored_.clear();
  announcing_ = announcing;
}

}  // namespace kvflow
