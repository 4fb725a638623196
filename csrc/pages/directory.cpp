#include "pages/directory.h"

#include <ranges>
#include <utility>

namespace kvflow {

PageDirectory::PageDirectory(const Layout& layout, const Geometry& device, const Geometry& host,
                             bool stores, bool zeroing)
    : layout(layout),
      tree(layout.block_tokens, layout.size()),
      pools{Pool(device, 1, zeroing), Pool(host, 0, false)},
      ledger(pools[kDevice], layout.size()),
      write_queue(tree, records_, stores),
      leaving_(pools[kDevice].partitions()),
      pinned_on_host_(layout.size()) {
  // Beyond this the records are faulted in as they are needed.
  constexpr int64_t kPreparedTokens = 8 << 20;
  int64_t expected = int64_t{device.slabs} * std::ranges::min(device.pages_per_slab);
  expected = std::min(expected, kPreparedTokens / std::max(layout.block_tokens, 16));
  records_.prepare(expected);
  tree.prepare(expected / layout.size());
  records_[kNoPage] = Page{};
  records_[kNoPage].slot[kDevice] = 0;
  for (auto& tier : counters) tier.resize(layout.size());
  if (stores) tree.start_keys();
}

// Called with -1 before a change to a page's references or slots, and with 1 after it.
void PageDirectory::count_use(const Page& page, int change) {
  for (Tier tier : {kDevice, kHost})
    counters[tier][page.group].in_use += page.in_use(tier) * change;
}

void PageDirectory::pin(PageId id) {
  Page& page = records_[id];
  if (page.users++) {
    ledger.demand[page.group] -= layout.groups[page.group].charged_once();
    return;
  }
  if (page.on_device()) {
    pools[kDevice].pin(page.group, page.slot[kDevice]);
    counters[kDevice][page.group].in_use += !page.busy[kDevice];
  }
  page.leaving = page.written = false;
  if (only_cached_on_device(page))
    move(id, kDevice, Stage::kNone);
  else
    refile(id);
}

void PageDirectory::unpin(PageId id) {
  Page& page = records_[id];
  if (--page.users) {
    ledger.demand[page.group] += layout.groups[page.group].charged_once();
    return;
  }
  if (page.on_device()) {
    pools[kDevice].unpin(page.group, page.slot[kDevice]);
    counters[kDevice][page.group].in_use -= !page.busy[kDevice];
  }
  touch(id);
}

void PageDirectory::pin_on_host(PageId id, int change) {
  Page& page = records_[id];
  count_use(page, -1);
  pinned_on_host_[page.group] -= page.host_users > 0;
  pinned_on_host_[page.group] += (page.host_users += change) > 0;
  count_use(page, 1);
  refile(id);
}

void PageDirectory::mark_busy(PageId id, Tier tier, int change) {
  Page& page = records_[id];
  count_use(page, -1);
  page.busy[tier] += change;
  count_use(page, 1);
  refile(id);
}

void PageDirectory::touch(PageId id) {
  Page& page = records_[id];
  move(id, kDevice, Stage::kNone);
  move(id, kHost, Stage::kNone);
  page.leaving = page.written = false;
  page.used_at = now;
  page.tick = tick;
  if (page.node != kNoNode) page.priority = tree[page.node].priority;
  if (only_cached_on_device(page))
    move(id, kDevice, page.users ? Stage::kNone : Stage::kRanked);
  else
    refile(id);
}

void PageDirectory::set_written(PageId id, bool written) {
  if (!records_[id].live) return;
  records_[id].written = written;
  refile(id);
}

void PageDirectory::set_priority(NodeId node, uint8_t priority) {
  if (std::exchange(tree[node].priority, priority) == priority) return;
  for (PageId id : tree.pages(node)) {
    if (id != kNoPage) touch(id);
  }
}

bool PageDirectory::may_pin(PageId id) const {
  const Page& page = records_[id];
  const Pool& pool = pools[kDevice];
  if (!usable(id) || !page.readable_on_device()) return false;
  return pool.per_slab(page.group) == 1 ||
         pool.pinned_in(pool.slab_of(page.group, page.slot[kDevice])) ||
         ledger.may_claim(page.group);
}

Stage PageDirectory::device_stage(const Page& page) const {
  if (!page.on_device() || page.users || (page.node == kNoNode && !page.host_users))
    return Stage::kNone;
  if (!page.leaving) return Stage::kRanked;
  if (page.filling) return Stage::kWaiting;
  if (has_host() && page.slot[kHost] == kNoSlot && !page.written) return Stage::kDirty;
  return page.busy[kDevice] || write_queue.holds_back(page) ? Stage::kWaiting : Stage::kClean;
}

void PageDirectory::requeue_leaving(PageId id, Stage before, Stage after) {
  Leaving& leaving = leaving_[pools[kDevice].partition_of(records_[id].group)];
  auto queue = [&](Stage at) -> Queue<PageId>& {
    return at == Stage::kDirty     ? leaving.dirty
           : at == Stage::kWaiting ? leaving.waiting
                                   : leaving.clean;
  };
  auto total = [&](Stage at) -> int64_t& {
    return at == Stage::kClean ? leaving.clean_bytes : leaving.unready_bytes;
  };
  if (before > Stage::kRanked) {
    queue(before).erase(id, links(kDevice));
    total(before) -= bytes(id);
  }
  if (after > Stage::kRanked) {
    queue(after).push(id, links(kDevice));
    total(after) += bytes(id);
  }
}

PageId PageDirectory::create(int group, Taken taken) {
  const Slot slot = taken.slot;
  static constexpr Page kNew{.users = 1, .live = true};
  PageId id = ids_.take();
  records_.cover(id);
  Page& page = records_[id] = kNew;
  page.group = group;
  page.foreign = taken.contents == Contents::kForeign;
  page.was_zero = taken.contents == Contents::kZero;
  page.slot[kDevice] = slot;
  pools[kDevice].set_owner(group, slot, id);
  pools[kDevice].pin(group, slot);
  ++counters[kDevice][group].in_use;
  return id;
}

void PageDirectory::give_host_slot(PageId id, Slot slot) {
  Page& page = records_[id];
  page.slot[kHost] = slot;
  pools[kHost].set_owner(page.group, slot, id);
  counters[kHost][page.group].in_use += page.in_use(kHost);
}

void PageDirectory::demote(PageId id) {
  Page& page = records_[id];
  if (page.stage[kDevice] != Stage::kRanked) return;
  page.leaving = true;
  move(id, kHost, Stage::kNone);  // A host copy is about to matter, so it is ranked anew.
  refile(id);
}

void PageDirectory::count_eviction(const Page& page, Tier tier) {
  Counters& counted = counters[tier][page.group];
  ++counted.evictions;
  counted.eviction_age += now - page.used_at;
}

void PageDirectory::evict(PageId id, Tier tier) {
  Page& page = records_[id];
  count_eviction(page, tier);
  free_slot(id, tier);
  if (page.on_device() || page.slot[kHost] != kNoSlot)
    refile(id);
  else
    withdraw(id, Removal::kEvicted);
}

void PageDirectory::move_slot(PageId blank, PageId id) {
  Page& page = records_[id];
  page.slot[kDevice] = std::exchange(records_[blank].slot[kDevice], kNoSlot);
  pools[kDevice].set_owner(page.group, page.slot[kDevice], id);
  records_[blank].users = 0;
  refile(blank);
}

void PageDirectory::free_slot(PageId id, Tier tier) {
  Page& page = records_[id];
  move(id, tier, Stage::kNone);
  counters[tier][page.group].in_use -= page.in_use(tier);
  Contents contents = page.foreign ? Contents::kForeign
                      : page.spare ? Contents::kZero
                                   : Contents::kOwn;
  pools[tier].give_back(page.group, std::exchange(page.slot[tier], kNoSlot), contents);
}

void PageDirectory::refile(PageId id) {
  Page& page = records_[id];
  bool wanted = page.node != kNoNode || page.host_users;
  if (page.slot[kHost] != kNoSlot) {
    bool free = !page.host_users && !page.busy[kHost] && (page.on_device() || !page.users);
    // A private page may be written again, so its host copy must not outlive its holder.
    if (free && !wanted)
      free_slot(id, kHost);
    else
      move(id, kHost, free ? Stage::kRanked : Stage::kNone);
  }
  move(id, kDevice, device_stage(page));
  events.update(id);
  if (wanted || page.users || page.busy[kDevice]) return;
  if (page.on_device()) free_slot(id, kDevice);
  if (page.busy[kHost]) return;
  page.live = page.unstored = false;
  ids_.give_back(id);
}

// What a page must wait for before it leaves the device has changed.
void PageDirectory::refile_leaving() {
  std::vector<PageId> ids;
  for (const Leaving& part : leaving_) {
    for (const Queue<PageId>& queue : {part.dirty, part.waiting, part.clean}) {
      for (PageId id = queue.front; id != kNoPage; id = links(kDevice)(id).next) ids.push_back(id);
    }
  }
  for (PageId id : ids) refile(id);
}

void PageDirectory::publish(PageId id, NodeId node, Ticket written_by) {
  Page& page = records_[id];
  if (PageId old = tree.page(node, page.group); old != kNoPage) detach(old, Removal::kObsolete);
  tree.page(node, page.group) = id;
  page.node = node;
  page.pending = written_by;
  page.used_at = now;
  write_queue.push(id);
  events.update(id);
}

void PageDirectory::detach(PageId id, Removal why) {
  Page& page = records_[id];
  write_queue.skipped += page.unstored && why != Removal::kObsolete;
  if (why == Removal::kEvicted && !page.users && !page.host_users) {
    for (Tier tier : {kDevice, kHost}) {
      if (page.slot[tier] != kNoSlot) count_eviction(page, tier);
    }
  }
  events.withdraw(id);
  NodeId node = std::exchange(page.node, kNoNode);
  tree.page(node, page.group) = kNoPage;
  unqueue_for_stores(id, node);
  refile(id);
}

void PageDirectory::remove_leaf(NodeId node, Removal why) {
  for (PageId id : tree.pages(node)) {
    if (id != kNoPage) detach(id, why);
  }
  tree.remove(node);
}

bool PageDirectory::complete(NodeId node) const {
  return std::ranges::all_of(tree[node].encoded ? layout.encoder_groups : layout.token_groups,
                             [&](int group) { return tree.page(node, group) != kNoPage; });
}

void PageDirectory::trim(NodeId node, Removal why) {
  while (node != kNoNode && !tree[node].children && !tree[node].sequences) {
    if (complete(node)) return;
    NodeId parent = tree[node].parent;
    remove_leaf(node, why);
    node = parent;
  }
}

void PageDirectory::withdraw(PageId id, Removal why) {
  NodeId node = records_[id].node;
  if (node == kNoNode) return;
  // Every hit below needs this page, unless a store can fill the hole.
  bool cuts_off = layout.groups[records_[id].group].charged_once() && !write_queue.enabled &&
                  tree[node].children;
  detach(id, why);
  if (cuts_off) {
    std::vector<NodeId> below = tree.subtree(node);
    for (size_t i = below.size() - 1; i > 0; --i) {
      if (!tree[below[i]].children && !tree[below[i]].sequences) remove_leaf(below[i], why);
    }
  }
  trim(node, why);
}

void PageDirectory::clear() {
  bool announcing = events.active();
  events.set_active(false);  // Subscribers hear of it as one event.
  std::vector<NodeId> nodes = tree.nodes();
  for (NodeId node : nodes | std::views::reverse) remove_leaf(node, Removal::kObsolete);
  write_queue.front();
  events.set_active(announcing);
}

void PageDirectory::queue_all_for_stores() {
  for (NodeId node : tree.nodes()) queue_for_stores(node);
}

bool PageDirectory::queue_used_for_stores(int64_t most_pages) {
  while (most_pages > 0 && !reuse_log.empty()) {
    const NodeId node = reuse_log.take();
    if (tree[node].root != kNoNode) most_pages -= queue_for_stores(node);
  }
  return !reuse_log.empty();
}

int PageDirectory::queue_for_stores(NodeId node) {
  int count = 0;
  for (PageId id : tree.pages(node)) {
    if (id != kNoPage) write_queue.push(id);
  }
  for (PageId id : tree.pages(node)) {
    if (id == kNoPage) continue;
    refile(id);
    ++count;
  }
  return count;
}

void PageDirectory::unqueue_for_stores(PageId id, NodeId node) {
  if (!records_[id].unstored) return;
  records_[id].unstored = false;
  for (PageId other : tree.pages(node)) {
    if (other != kNoPage) refile(other);
  }
}

void PageDirectory::set_shedding(bool shedding) {
  if (std::exchange(write_queue.shedding, shedding) != shedding && shedding) refile_leaving();
}

void PageDirectory::audit(std::span<const Page> expected) const {
  std::vector<int64_t> slots[kTiers], in_use[kTiers];
  for (Tier tier : {kDevice, kHost})
    slots[tier] = in_use[tier] = std::vector<int64_t>(layout.size());
  std::vector<std::set<int>> claimed(layout.size());
  int64_t leaving_bytes = 0;
  size_t live = 0;
  for (uint32_t index = 1; index < ids_.end(); ++index) {
    PageId id{index};
    const Page& page = records_[id];
    check(page.users == expected[index].users,
          "a page's users differ from the requests that have it");
    check(page.host_users == expected[index].host_users,
          "a page's host_users differ from the suspended requests");
    for (Tier tier : {kDevice, kHost}) {
      check(page.busy[tier] == expected[index].busy[tier],
            "a page's copies differ from those running");
    }
    if (!page.live) {
      check(!page.users && !page.host_users && !page.busy[kDevice] && !page.busy[kHost],
            "a page was freed while held");
      continue;
    }
    ++live;
    check(page.node != kNoNode || page.users || page.host_users || page.busy[kDevice] ||
              page.busy[kHost],
          "a page has leaked: nothing refers to it");
    check(page.on_device() || page.slot[kHost] != kNoSlot, "a page has no copy");
    check(!page.users || page.on_device(), "a page in use is not on the device");
    check(page.node == kNoNode || (tree.page(page.node, page.group) == id && !page.lost),
          "a published page is lost, or is not its node's");
    Stage due = device_stage(page), stage = page.stage[kDevice];
    check(stage == due || (stage == Stage::kClean && page.leaving && !page.in_use(kDevice)),
          "a page is in the wrong queue");
    if (stage > Stage::kRanked) leaving_bytes += bytes(id);
    for (Tier tier : {kDevice, kHost}) {
      if (page.slot[tier] == kNoSlot) continue;
      const Pool& pool = pools[tier];
      int slab = pool.slab_of(page.group, page.slot[tier]);
      check(slab >= pool.first() && (pool.uniform() || pool.group_of(slab) == page.group),
            "a page lies in another group's slab");
      check(pool.owners(slab)[page.slot[tier] % pool.per_slab(page.group)] == id,
            "two pages have one slot");
      ++slots[tier][page.group];
      in_use[tier][page.group] += page.in_use(tier);
      if (tier == kDevice && page.users && slab < pool.bound()) claimed[page.group].insert(slab);
    }
  }
  check(live == ids_.live(), "a page's record has leaked");
  for (const Leaving& part : leaving_) leaving_bytes -= part.clean_bytes + part.unready_bytes;
  check(!leaving_bytes, "the bytes leaving the device are miscounted");
  for (Tier tier : {kDevice, kHost}) {
    pools[tier].audit();
    for (int group = 0; group < layout.size(); ++group) {
      check(in_use[tier][group] == counters[tier][group].in_use, "the pages in use are miscounted");
      check(slots[tier][group] == pools[tier].used(group), "a slot has leaked");
    }
  }
  for (int group = 0; group < layout.size(); ++group) {
    check(std::ssize(claimed[group]) == pools[kDevice].claimed(group),
          "claimed slabs are miscounted");
  }
  check(ledger.slack() + pools[kDevice].bound() - ledger.limit >= 0,
        "more is promised than the device has");
}

}  // namespace kvflow
