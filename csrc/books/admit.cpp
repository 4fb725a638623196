// The ways onto the device, and the way down to the host.
#include <ranges>
#include <utility>

#include "books/books.h"

namespace kvflow {

// A dry run of `place`: it changes nothing, not even the eviction order.
bool Books::fits(const Promise& promise, std::span<const Need> needs) {
  const Pool& pool = pages.pool(kDevice);
  Promise more(groups()), shared(groups());
  std::vector<std::pair<int, int>> slabs;
  for (const Need& need : needs) {
    ++more[need.group];
    if (need.kind != Need::kShare) continue;
    const Page& page = pages[need.page];
    shared[need.group] += page.users && pages.groups[need.group].full();
    if (pool.uniform() || !page.on_device()) continue;
    std::pair claim{pool.slab_of(need.group, page.slot[kDevice]), need.group};
    if (!pool.pinned_in(claim.first) && (slabs.empty() || slabs.back() != claim))
      slabs.push_back(claim);
  }
  std::ranges::sort(slabs);
  slabs.erase(std::unique(slabs.begin(), slabs.end()), slabs.end());
  std::vector<int> claims(groups());
  for (auto [slab, group] : slabs) ++claims[group];
  for (int group = 0; group < groups(); ++group)
    more[group] = std::max(more[group], promise.at(group)) - shared[group];
  return (shortfall = -pages.ledger.slack(more, claims)) <= 0;
}

bool Books::allocate_all(std::span<const int> wanted_groups, std::vector<PageId>& fresh) {
  int64_t wanted_bytes = 0;
  for (int group : wanted_groups) wanted_bytes += pages.groups[group].page_bytes;
  fresh.reserve(wanted_groups.size());
  for (int group : wanted_groups) {
    PageId id = pages.allocate(group, wanted_bytes);
    if (id == kNoPage) {
      for (PageId taken : fresh | std::views::reverse) pages.unpin(taken);
      return false;
    }
    fresh.push_back(id);
    wanted_bytes -= pages.groups[group].page_bytes;
  }
  return true;
}

// Promises, pins and allocates for `needs`, and starts their copies.
Outcome Books::place(Sequence& sequence, const Promise& promise, std::span<const Need> needs,
                     int committed, int capacity) {
  if (!fits(promise, needs)) return Outcome::kNoRoom;
  std::vector<int> wanted, counts(groups());
  std::vector<std::pair<PageId, Tier>> sources;
  // An attempt that fails is no use of a page. If it earned the page another write to the host,
  // each retry could start one, and wait for it, for ever.
  std::vector<PageId> written;
  for (const Need& need : needs) {
    const Page& page = pages[need.page];
    if (page.written) written.push_back(need.page);
    ++counts[need.group];
    if (need.kind != Need::kShare || !page.on_device()) wanted.push_back(need.group);
    if (need.kind != Need::kCopy) continue;
    bool readable = page.on_device() && !page.filling;
    if (!readable && !page.on_host()) return Outcome::kBusy;
    sources.emplace_back(need.page, readable ? kDevice : kHost);
  }
  for (int group = 0; group < groups(); ++group) {
    sequence.holdings[group].promised = promise[group];
    charge(sequence, group, counts[group]);
  }
  for (const Need& need : needs) {
    if (need.kind == Need::kShare) pages.pin(need.page);
  }
  for (auto [id, tier] : sources) {
    pages.mark_busy(id, tier, 1);
    pages.touch(id);
  }
  for (PageId id : written) pages.set_written(id, true);
  std::vector<PageId> fresh;
  bool placed = allocate_all(wanted, fresh);
  if (placed) {
    for (int group = 0; group < groups(); ++group) {
      const Group& kind = pages.groups[group];
      Holding& holding = sequence.holdings[group];
      holding.pages.assign(kind.recurrent ? 1 : blocks_for(capacity), kNoPage);
      holding.slots.assign(holding.pages.size(), 0);
      holding.count = counts[group];
      holding.stale_end = kind.stale(committed, block_tokens).end;
      holding.note_change(0, holding.pages.size());
    }
    auto next = fresh.begin();
    for (const Need& need : needs) {
      PageId id = need.kind == Need::kShare ? need.page : *next++;
      if (need.kind == Need::kCopy) {
        pages.copy(need.page, id);
      } else if (!pages[id].on_device()) {
        pages.move_slot(*next++, id);
        pages.copy(id, id);
      }
      wait_for(sequence, pages[id].pending);
      sequence.holdings[need.group].pages[need.block] = id;
      sequence.holdings[need.group].slots[need.block] = pages[id].slot[kDevice];
    }
    sequence.residence = Residence::kDevice;
    sequence.blocks = blocks_for(capacity);
    sequence.committed = committed;
    sequence.reserved = std::max(sequence.reserved, committed);
    sequence.failures_seen = 0;
  } else {
    // The hit is unpinned until the next attempt, and writes left queued would take its host slots.
    auto only_on_host = [&](const Need& need) {
      return need.kind != Need::kBlank && !pages[need.page].on_device();
    };
    if (std::ranges::any_of(needs, only_on_host)) pages.write_dirty(false);
    for (const Need& need : needs | std::views::reverse) {
      if (need.kind == Need::kShare) pages.unpin(need.page);
    }
    for (int group = 0; group < groups(); ++group) {
      sequence.holdings[group].promised = 0;
      charge(sequence, group, 0);
    }
  }
  for (PageId id : written) pages.set_written(id, !placed);
  for (auto [id, tier] : sources) pages.mark_busy(id, tier, -1);
  if (placed) pages.write_ahead();
  return placed ? Outcome::kDone : Outcome::kBusy;
}

// A block's tokens count for the lowest tier that any of its pages came from.
void Books::count_reuse(Sequence& sequence, const Hit& hit, std::span<const Need> needs) const {
  std::vector<uint8_t> sources(blocks_for(hit.tokens));
  sequence.reused = {};
  if (!hit.tokens) return;
  for (const Need& need : needs) {
    uint8_t source = need.kind == Need::kBlank ? 2 : pages[need.page].on_device() ? 0 : 1;
    // Without full attention, most blocks have no page: the last one's stands for them.
    int block = pages.groups[need.group].recurrent ? sources.size() - 1 : need.block;
    sources[block] = std::max(sources[block], source);
  }
  if (std::ranges::none_of(pages.groups, &Group::full)) std::ranges::fill(sources, sources.back());
  for (uint8_t source : sources) sequence.reused[source] += block_tokens;
  sequence.reused[sources.back()] -= sources.size() * block_tokens - hit.tokens;
}

Outcome Books::admit_hit(Sequence& sequence, const Promise& promise, const Hit& hit, bool steal) {
  const int whole = hit.tokens / block_tokens, last = blocks_for(hit.tokens) - 1;
  int in_tree = std::min<int>(whole, hit.path.size());
  auto node_of = [&](int block) {
    return block == whole ? hit.partial : block < std::ssize(hit.path) ? hit.path[block] : kNoNode;
  };
  std::vector<Need> needs;
  needs.reserve((last + 1) * groups());
  std::vector<PageId> stolen;
  std::vector<std::pair<int, int>> to_load;
  for_live_blocks(hit.tokens, hit.tokens, [&](int group, int block) {
    bool recurrent = pages.groups[group].recurrent;
    if (!hit.tokens) return needs.push_back({Need::kBlank, group, block, kNoPage});
    NodeId node = node_of(recurrent ? last : block);
    PageId id = node == kNoNode ? kNoPage : pages.tree.page(node, group);
    if (!pages.usable(id)) {
      to_load.emplace_back(group, recurrent ? last : block);
      if (!recurrent) in_tree = std::min(in_tree, block);
      return needs.push_back({Need::kBlank, group, block, kNoPage});
    }
    bool copied = (recurrent || block == whole) && !sequence.read_only;
    const Page& page = pages[id];
    if (copied && steal && page.on_device() && !page.users && !page.holders) {
      stolen.push_back(id);
      copied = false;
    }
    needs.push_back({copied ? Need::kCopy : Need::kShare, group, block, id});
  });
  count_reuse(sequence, hit, needs);
  // Allocation prunes the tree, so the tip is held first.
  NodeId state_node =
      hit.tokens && hit.tokens % block_tokens == 0 && in_tree == whole ? node_of(last) : kNoNode;
  set_tip(sequence, in_tree ? hit.path[in_tree - 1] : pages.tree.open_root(sequence.scope));
  Outcome outcome = place(sequence, promise, needs, hit.tokens, hit.tokens);
  if (outcome != Outcome::kDone) {
    set_tip(sequence, kNoNode);
    return outcome;
  }
  for (PageId id : stolen) pages.withdraw(id);
  if (state_node != kNoNode && !recurrent_groups_.empty()) sequence.snapshots.push_back(state_node);
  sequence.shared = hit.path.size() * block_tokens;
  if (pages.adaptive) pages.adaptive->arrive(sequence);
  sequence.to_load = std::move(to_load);
  sequence.filled = false;
  return outcome;
}

Outcome Books::admit(Sequence& sequence, const Promise& promise, int limit) {
  // A match does not survive an attempt, whose evictions prune the tree.
  auto attempt = [&](bool copies, bool steal) {
    return admit_hit(sequence, promise, match(pages, block_tokens, sequence, limit, copies), steal);
  };
  // Busy with nothing running: a copy's source is in the way of its own destination.
  auto stuck = [&](Outcome outcome) { return outcome == Outcome::kBusy && pages.quiet(); };
  Outcome outcome = attempt(true, false);
  if (stuck(outcome)) outcome = attempt(true, true);
  if (stuck(outcome)) outcome = attempt(false, false);
  // A scattered hit can pin more slabs than computing it again would.
  if (outcome == Outcome::kNoRoom && !pages.pool(kDevice).uniform()) {
    int64_t with_hit = shortfall;
    outcome = admit_hit(sequence, promise, Hit{}, false);
    shortfall = std::min(shortfall, with_hit);
  }
  return outcome;
}

Outcome Books::admit_blank(Sequence& sequence, const Promise& promise) {
  int capacity =
      sequence.reserved ? std::min(sequence.reserved + extra_tokens, sequence.max_reserved) : 0;
  std::vector<Need> needs;
  for_live_blocks(sequence.committed, capacity, [&](int group, int block) {
    needs.push_back({Need::kBlank, group, block, kNoPage});
  });
  Outcome outcome = place(sequence, promise, needs, sequence.committed, capacity);
  if (outcome != Outcome::kDone) return outcome;
  if (sequence.publishing) set_tip(sequence, pages.tree.open_root(sequence.scope));
  sequence.filled = false;
  return outcome;
}

Outcome Books::admit_fork(Sequence& child, Sequence& parent, const Promise& promise) {
  if (waiting(parent)) return Outcome::kBusy;
  int capacity = 0;
  for (int group : attention_groups_) capacity = parent.holdings[group].pages.size() * block_tokens;
  capacity = std::min({capacity, parent.committed + extra_tokens, child.max_reserved});
  std::vector<Need> needs;
  for_live_blocks(parent.committed, capacity, [&](int group, int block) {
    bool mutable_page = pages.groups[group].recurrent || block >= parent.committed / block_tokens;
    needs.push_back({mutable_page ? Need::kCopy : Need::kShare, group, block,
                     parent.holdings[group].pages[block]});
  });
  Outcome outcome = place(child, promise, needs, parent.committed, capacity);
  if (outcome != Outcome::kDone) return outcome;
  child.tokens = parent.tokens;
  child.prompt_length = parent.prompt_length;
  pages.tree.marks.retain(child.tokens);
  child.publishing = parent.publishing;
  child.state_exact = parent.state_exact;
  child.filled = false;
  child.reused = {child.committed, 0, 0};
  child.snapshots = parent.snapshots;
  set_tip(child, parent.tip);
  parent.waits = child.waits;  // It must not write its tail while that is being copied.
  wait_for(child, parent.fence);
  return outcome;
}

Outcome Books::admit_from_host(Sequence& sequence, const Promise& promise) {
  std::vector<Need> needs;
  int capacity = 0;
  for (int group = 0; group < groups(); ++group) {
    const auto& held = sequence.holdings[group].pages;
    if (!pages.groups[group].recurrent) capacity = held.size() * block_tokens;
    for (int block = 0; block < std::ssize(held); ++block) {
      if (held[block] != kNoPage) needs.push_back({Need::kShare, group, block, held[block]});
    }
  }
  Outcome outcome = place(sequence, promise, needs, sequence.committed, capacity);
  if (outcome == Outcome::kNoRoom && !pages.pool(kDevice).uniform() && fits(promise, {})) {
    // Only its scattered device copies are in the way; loaded again, they lie together.
    for (const Need& need : needs) pages.drop_device_copy(need.page);
    outcome = place(sequence, promise, needs, sequence.committed, capacity);
  }
  return outcome;
}

void Books::salvage(Sequence& sequence, std::span<const bool> loaded) {
  int good_blocks = INT32_MAX;
  for (size_t i = 0; i < std::min(loaded.size(), sequence.to_load.size()); ++i) {
    if (loaded[i]) continue;
    auto [group, block] = sequence.to_load[i];
    size_t index = block * groups() + group;
    if (index < sequence.stored.size()) sequence.stored[index] = false;
    good_blocks = std::min(good_blocks, block);
  }
  sequence.filled = !damaged(sequence);
  publish_blocks(sequence, good_blocks);
  sequence.filled = false;
}

Ticket Books::hold_pages(Sequence& sequence, bool awaited) {
  Ticket ticket = pages.open_fence();
  if (awaited) await_fence(sequence, ticket);
  if (sequence.residence != Residence::kDevice) return ticket;
  for_pages(sequence, [&](PageId id) {
    pages.pin(id);
    pages.unpin(id, ticket);
  });
  return ticket;
}

void Books::arrive(Sequence& sequence, bool filled) {
  drop_holds(sequence);
  sequence.filled |= filled;
  sequence.snapshot_due = !recurrent_groups_.empty() && !sequence.to_load.empty();
  sequence.to_load.clear();
  publish_blocks(sequence);
}

bool Books::start_spill(Sequence& sequence) {
  if (!pages.has_host() || sequence.holds_host || waiting(sequence)) return false;
  Promise more(groups());
  bool torn = false;
  for_pages(sequence, [&](PageId id) {
    more[pages[id].group] += !pages[id].holders;
    torn |= pages[id].write_void;
  });
  if (torn || !pages.host_could_hold(more)) return false;
  for_pages(sequence, [&](PageId id) { pages.hold(id); });
  sequence.holds_host = true;
  bool started = true;
  for_pages(sequence, [&](PageId id) {
    started = started && (pages[id].slot[kHost] != kNoSlot || pages.write_to_host(id));
  });
  if (!started) cancel_spill(sequence);
  return started;
}

Outcome Books::finish_spill(Sequence& sequence) {
  bool writing = false, failed = false;
  for_pages(sequence, [&](PageId id) {
    writing |= pages[id].writing;
    failed |= pages[id].slot[kHost] == kNoSlot;
  });
  if (failed) {
    cancel_spill(sequence);
    return Outcome::kNoRoom;
  }
  if (writing) return Outcome::kBusy;
  leave_device(sequence);
  sequence.residence = Residence::kHost;
  return Outcome::kDone;
}

void Books::cancel_spill(Sequence& sequence) {
  for_pages(sequence, [&](PageId id) {
    if (pages[id].node == kNoNode && pages[id].holders == 1) pages.void_write(id);
  });
  drop_holds(sequence);
}

}  // namespace kvflow
