#include "pages/directory.h"

#include <ranges>
#include <utility>

namespace kvflow {
namespace {

constexpr Page kNewPage = [] {
  Page page;
  page.users = 1, page.live = true;
  return page;
}();
constexpr Page kFreePage;
constexpr int kLooksPerRemoval = 16;

// Most ids fall by one along a run, whose records were last used too long ago to be in the cache.
template <class Id>
class FallingIds {
 public:
  // Calls `prefetch` for those that are likely to come soon after `id`.
  void pass(Id id, auto&& prefetch) {
    const int64_t at = static_cast<int64_t>(id);
    if (std::exchange(last_, at) != at + 1) fetched_ = at;
    while (fetched_ > std::max<int64_t>(at - kAhead, 0)) prefetch(static_cast<Id>(--fetched_));
  }

 private:
  static constexpr int kAhead = 24;
  int64_t last_ = 0, fetched_ = 0;
};

}  // namespace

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
  const int64_t most = kPreparedTokens / std::max(layout.block_tokens, 16);
  prepared_pages = std::min(most, int64_t{device.slabs} * std::ranges::min(device.pages_per_slab));
  records_.prepare(prepared_pages);
  tree.prepare(prepared_pages / layout.size());
  pools[kDevice].prepare(
      std::min<int64_t>(device.slabs, most / std::ranges::max(device.pages_per_slab)));
  records_[kNoPage] = Page{};
  records_[kNoPage].slot = 0;
  for (auto& tier : counters) tier.resize(layout.size());
}

// Called with -1 before a change to a page's references or slots, and with 1 after it.
void PageDirectory::count_use(PageId id, Tier tier, int change) {
  counters[tier][records_[id].group].in_use += in(id, tier).in_use() * change;
}

void PageDirectory::pin(PageId id) {
  Page& page = records_[id];
  if (page.users++) {
    ledger.demand[page.group] -= layout.groups[page.group].charged_once();
    return;
  }
  if (page.on_device()) {
    pools[kDevice].pin(page.group, page.slot);
    counters[kDevice][page.group].in_use += !page.busy;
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
    pools[kDevice].unpin(page.group, page.slot);
    counters[kDevice][page.group].in_use -= !page.busy;
  }
  touch(id);
}

int PageDirectory::pin(std::span<const PageId> table) {
  run_.resize(table.size());
  PageId* ranked = run_.data();
  int64_t shared = 0, busy = 0;
  int group = 0, others = 0;
  for (PageId id : table | std::views::reverse) {
    if (id == kNoPage) continue;
    Page& page = records_[id];
    group = page.group;
    if (page.users) {
      ++page.users, ++shared;
    } else if (page.stage[kDevice] == Stage::kRanked && only_cached_on_device(page)) {
      page.users = 1, page.stage[kDevice] = Stage::kNone, page.written = false;
      pools[kDevice].pin(group, page.slot);
      busy += page.busy > 0;
      *ranked++ = id;
    } else {
      pin(id), ++others;
    }
  }
  ledger.demand[group] -= shared * layout.groups[group].charged_once();
  counters[kDevice][group].in_use += ranked - run_.data() - busy;
  policy->erase({run_.data(), ranked}, kDevice);
  return shared + others + (ranked - run_.data());
}

void PageDirectory::unpin(std::span<PageId> ids) {
  PageId* unused = ids.data();  // Those so far that only await their rank.
  auto rank = [&] { policy->insert({ids.data(), std::exchange(unused, ids.data())}, kDevice); };
  for (PageId id : ids) {
    Page& page = records_[id];
    if (page.users == 1 && only_cached_on_device(page)) {
      page.users = 0, page.stage[kDevice] = Stage::kRanked, page.used_at = now;
      page.leaving = page.written = false;
      if (has_priorities) page.priority = tree[page.node].priority;
      pools[kDevice].unpin(page.group, page.slot);
      counters[kDevice][page.group].in_use -= !page.busy;
      *unused++ = id;
      continue;
    }
    if (page.users == 1 && unused != ids.data()) rank();
    unpin(id);
  }
  rank();
}

void PageDirectory::pin_on_host(PageId id, int change) {
  Page& page = records_[id];
  count_use(id, kHost, -1);
  pinned_on_host_[page.group] -= page.held_on_host;
  page.held_on_host = records_.hosts[id].users += change;
  pinned_on_host_[page.group] += page.held_on_host;
  count_use(id, kHost, 1);
  refile(id);
}

void PageDirectory::mark_busy(PageId id, Tier tier, int change) {
  count_use(id, tier, -1);
  records_.in(id, tier).busy += change;
  count_use(id, tier, 1);
  refile(id);
}

void PageDirectory::touch(PageId id) {
  Page& page = records_[id];
  move(id, kDevice, Stage::kNone);
  move(id, kHost, Stage::kNone);
  page.leaving = page.written = false;
  page.used_at = now;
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
  has_priorities = true;
  for (PageId id : tree.pages(node)) {
    if (id != kNoPage) touch(id);
  }
}

bool PageDirectory::may_pin(PageId id) const {
  const Page& page = records_[id];
  const Pool& pool = pools[kDevice];
  if (!usable(id) || !page.readable_on_device()) return false;
  return pool.per_slab(page.group) == 1 || pool.pinned_in(pool.slab_of(page.group, page.slot)) ||
         ledger.may_claim(page.group);
}

Stage PageDirectory::device_stage(const Page& page) const {
  if (!page.on_device() || page.users || (page.node == kNoNode && !page.held_on_host))
    return Stage::kNone;
  if (!page.leaving) return Stage::kRanked;
  if (page.filling) return Stage::kWaiting;
  if (has_host() && !page.hosted && !page.written) return Stage::kDirty;
  return page.busy || write_queue.holds_back(page) ? Stage::kWaiting : Stage::kClean;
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
  counters[kDevice][records_[id].group].leaving +=
      (after > Stage::kRanked) - (before > Stage::kRanked);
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
  const PageId id = ids_.take();
  records_.cover(id);
  Page& page = records_[id] = kNewPage;
  page.slot = taken.slot, page.group = group;
  page.foreign = taken.contents == Contents::kForeign;
  page.was_zero = taken.contents == Contents::kZero;
  pools[kDevice].set_owner(group, page.slot, id);
  pools[kDevice].pin(group, page.slot);
  ++counters[kDevice][group].in_use;
  return id;
}

size_t PageDirectory::create_in_free_slots(int group, std::span<PageId> ids) {
  Pool& pool = pools[kDevice];
  ids = ids.first(pool.ready_slots(group, ids.size()));
  if (ids.empty()) return 0;
  ids_.take(ids);
  records_.cover(PageId{ids_.end()});
  Page own = kNewPage;
  own.group = group;
  Page zero = own;
  zero.was_zero = true;
  pool.take_ready(group, ids, [&](PageId id, Taken taken) {
    (records_[id] = taken.contents == Contents::kZero ? zero : own).slot = taken.slot;
  });
  counters[kDevice][group].in_use += ids.size();
  return ids.size();
}

void PageDirectory::give_host_slot(PageId id, Slot slot) {
  records_.hosts[id].slot = slot;
  records_[id].hosted = true;
  pools[kHost].set_owner(records_[id].group, slot, id);
  count_use(id, kHost, 1);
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
  if (page.on_device() || page.hosted)
    refile(id);
  else
    withdraw(id, Removal::kEvicted);
}

// Takes a branch from its leaf up, for as long as that is the policy's order too.
void PageDirectory::evict_run(PageId victim, size_t most) {
  if (layout.size() > 1 || !policy->follows_links(kDevice)) return evict(victim, kDevice);
  run_.resize(most);
  run_nodes_.resize(most);
  size_t count = 0;
  double age = 0;
  NodeId node = records_[victim].node, below = kNoNode;
  FallingIds<PageId> next_pages;
  FallingIds<NodeId> next_nodes;
  for (PageId id = victim; count < most && node != kNoNode; id = records_[id].links.next) {
    const Page& page = records_[id];
    if (page.node != node || page.busy || page.hosted || page.held_on_host) break;
    if (tree[node].child != below || tree[node].sequences) break;
    run_[count] = id, run_nodes_[count++] = node;
    age += now - page.used_at;
    next_pages.pass(id, [&](PageId ahead) { __builtin_prefetch(&records_[ahead], 1); });
    next_nodes.pass(node, [&](NodeId ahead) { tree.prefetch(ahead); });
    node = tree[below = node].parent;
  }
  if (!count) return evict(victim, kDevice);
  const std::span<const PageId> ids(run_.data(), count);
  policy->erase(ids, kDevice);
  for (PageId id : ids) {
    events.withdraw(id);
    Page& page = records_[id];
    pools[kDevice].give_back(0, page.slot, page.foreign ? Contents::kForeign : Contents::kOwn);
    std::memcpy(&page, &kFreePage, sizeof page);  // An assignment is built up on the stack.
  }
  ids_.give_back(ids);
  counters[kDevice][0].evictions += count;
  counters[kDevice][0].eviction_age += age;
  tree.remove_run({run_nodes_.data(), count});
  trim(node, Removal::kEvicted);
}

void PageDirectory::move_slot(PageId blank, PageId id) {
  Page& page = records_[id];
  page.slot = std::exchange(records_[blank].slot, kNoSlot);
  pools[kDevice].set_owner(page.group, page.slot, id);
  records_[blank].users = 0;
  refile(blank);
}

void PageDirectory::free_slot(PageId id, Tier tier) {
  Page& page = records_[id];
  move(id, tier, Stage::kNone);
  count_use(id, tier, -1);
  page.hosted &= tier != kHost;
  Contents contents = page.foreign ? Contents::kForeign
                      : page.spare ? Contents::kZero
                                   : Contents::kOwn;
  pools[tier].give_back(page.group, std::exchange(records_.in(id, tier).slot, kNoSlot), contents);
}

void PageDirectory::refile(PageId id) {
  Page& page = records_[id];
  bool wanted = page.node != kNoNode || page.held_on_host;
  if (page.hosted) {
    bool free = !in(id, kHost).in_use() && (page.on_device() || !page.users);
    // A private page may be written again, so its host copy must not outlive its holder.
    if (free && !wanted)
      free_slot(id, kHost);
    else
      move(id, kHost, free ? Stage::kRanked : Stage::kNone);
  }
  move(id, kDevice, device_stage(page));
  events.update(id);
  if (wanted || page.users || page.busy) return;
  if (page.on_device()) free_slot(id, kDevice);
  if (in(id, kHost).busy) return;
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
  if (PageId old = tree.page(node, records_[id].group); old != kNoPage)
    detach(old, Removal::kObsolete);
  attach(id, node, written_by);
}

void PageDirectory::detach(PageId id, Removal why) {
  Page& page = records_[id];
  write_queue.skipped += page.unstored && why != Removal::kObsolete && !tree.cleared(page.node);
  if (why == Removal::kEvicted && !page.users && !page.held_on_host) {
    for (Tier tier : {kDevice, kHost}) {
      if (in(id, tier).exists()) count_eviction(page, tier);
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
  while (node != kNoNode && !tree[node].children() && !tree[node].sequences) {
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
                  tree[node].children();
  detach(id, why);
  if (cuts_off) {
    std::vector<NodeId> below = tree.subtree(node);
    for (size_t i = below.size() - 1; i > 0; --i) {
      if (!tree[below[i]].children() && !tree[below[i]].sequences) remove_leaf(below[i], why);
    }
  }
  trim(node, why);
}

void PageDirectory::clear() {
  tree.clear();
  events.take();  // Subscribers hear of it as one event.
  write_queue.clear();
}

// Requests come and go between calls, so `climbing_` may by now be any node, or none.
bool PageDirectory::sweep(int64_t most) {
  for (int64_t looks = most * kLooksPerRemoval; looks > 0 && tree.has_cleared(); --looks) {
    const NodeId node = climbing_;
    if (node == kNoNode || tree[node].children() || tree[node].root == kNoNode ||
        !tree.cleared(node)) {
      swept_ = NodeId{static_cast<uint32_t>(swept_) + 1};
      climbing_ = swept_ = swept_ < tree.id_end() ? swept_ : kNoNode;
      continue;
    }
    climbing_ = tree[node].parent;
    remove_leaf(node, Removal::kObsolete);
    looks -= kLooksPerRemoval * layout.size();
  }
  return !tree.has_cleared();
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

}  // namespace kvflow
