#include "books/admission.h"

#include <ranges>

namespace kvflow {

// A dry run of `place`: it changes nothing, not even the eviction order.
bool Admission::fits(const Promise& promise, std::span<const Need> needs) {
  const Pool& pool = pages.pools[kDevice];
  Promise more(layout.size()), shared(layout.size());
  std::vector<std::pair<int, int>> slabs;
  for (const Need& need : needs) {
    ++more[need.group];
    if (need.kind != Need::kShare) continue;
    const Page& page = pages[need.page];
    shared[need.group] += page.users && layout.groups[need.group].charged_once();
    if (pool.uniform() || !page.on_device()) continue;
    std::pair claim{pool.slab_of(need.group, page.slot[kDevice]), need.group};
    if (!pool.pinned_in(claim.first) && (slabs.empty() || slabs.back() != claim))
      slabs.push_back(claim);
  }
  std::ranges::sort(slabs);
  slabs.erase(std::unique(slabs.begin(), slabs.end()), slabs.end());
  std::vector<int> claims(layout.size());
  for (auto [slab, group] : slabs) ++claims[group];
  for (int group = 0; group < layout.size(); ++group)
    more[group] = std::max(more[group], promise.at(group)) - shared[group];
  return pages.ledger.fits(more, claims);
}

// Promises, pins and allocates for `needs`, and starts their copies.
Outcome Admission::place(Sequence& sequence, const Promise& promise, std::span<const Need> needs,
                         int committed, int capacity) {
  if (!fits(promise, needs)) return Outcome::kNoRoom;
  std::vector<int> wanted, counts(layout.size());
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
    bool readable = page.readable_on_device();
    if (!readable && !page.on_host()) return Outcome::kBusy;
    sources.emplace_back(need.page, readable ? kDevice : kHost);
  }
  for (int group = 0; group < layout.size(); ++group) {
    sequence.holdings[group].promised = promise[group];
    sequences.charge(sequence, group, counts[group]);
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
  bool placed = allocator.allocate(wanted, fresh);
  if (placed) {
    for (int group = 0; group < layout.size(); ++group) {
      const LayerKind& kind = layout.kind(group);
      Holding& holding = sequence.holdings[group];
      holding.pages.assign(kind.table_length(layout.at(capacity, sequence.encoder)), kNoPage);
      holding.slots.assign(holding.pages.size(), 0);
      holding.count = counts[group];
      holding.stale_end = kind.stale(layout.at(committed)).end;
      holding.note_change(0, holding.pages.size());
    }
    auto next = fresh.begin();
    for (const Need& need : needs) {
      PageId id = need.kind == Need::kShare ? need.page : *next++;
      if (need.kind == Need::kCopy) {
        transfers.copy(need.page, id);
      } else if (!pages[id].on_device()) {
        pages.move_slot(*next++, id);
        transfers.copy(id, id);
      } else if (need.kind == Need::kLoad) {
        pages[id].foreign = false;  // It is overwritten whole, or else marked when it is let go.
      } else if (need.kind == Need::kBlank && pages[id].foreign) {
        transfers.zero(id, false);
      }
      sequences.wait_for(sequence, pages[id].pending);
      sequence.holdings[need.group].pages[need.index] = id;
      sequence.holdings[need.group].slots[need.index] = pages[id].slot[kDevice];
    }
    sequence.residence = Residence::kDevice;
    sequence.blocks = layout.blocks_for(capacity);
    sequence.committed = committed;
    sequence.reserved = std::max(sequence.reserved, committed);
    sequence.failures_seen = 0;
  } else {
    // The hit is unpinned until the next attempt, and writes left queued would take its host slots.
    auto only_on_host = [&](const Need& need) {
      return need.page != kNoPage && !pages[need.page].on_device();
    };
    if (std::ranges::any_of(needs, only_on_host)) allocator.write_dirty(false);
    for (const Need& need : needs | std::views::reverse) {
      if (need.kind == Need::kShare) pages.unpin(need.page);
    }
    sequences.drop_promise(sequence);
  }
  for (PageId id : written) pages.set_written(id, !placed);
  for (auto [id, tier] : sources) pages.mark_busy(id, tier, -1);
  if (placed) allocator.work_ahead();
  return placed ? Outcome::kDone : Outcome::kBusy;
}

// A block's tokens count for the lowest tier that any of its pages came from.
void Admission::count_reuse(Sequence& sequence, const Hit& hit, std::span<const Need> needs) const {
  std::vector<uint8_t> sources(layout.blocks_for(hit.tokens));
  sequence.reused = {};
  if (!hit.tokens) return;
  for (const Need& need : needs) {
    const Group& group = layout.groups[need.group];
    if (group.encoded() || (group.state() && need.index)) continue;
    uint8_t source = need.kind == Need::kLoad ? 2 : pages[need.page].on_device() ? 0 : 1;
    // Without full attention, most blocks have no page: the last one's stands for them.
    int block = group.state() ? sources.size() - 1 : need.index;
    sources[block] = std::max(sources[block], source);
  }
  if (std::ranges::none_of(layout.groups, &Group::full)) std::ranges::fill(sources, sources.back());
  for (uint8_t source : sources) sequence.reused[source] += layout.block_tokens;
  sequence.reused[sources.back()] -= sources.size() * layout.block_tokens - hit.tokens;
}

Outcome Admission::admit_hit(Sequence& sequence, const Promise& promise, const Hit& hit,
                             bool steal) {
  const int whole = hit.tokens / layout.block_tokens, last = layout.blocks_for(hit.tokens) - 1;
  int in_tree = std::min<int>(whole, hit.path.size());
  auto node_of = [&](int block) {
    return block == whole ? hit.partial : block < std::ssize(hit.path) ? hit.path[block] : kNoNode;
  };
  std::vector<Need> needs;
  needs.reserve((last + 1) * layout.size());
  std::vector<PageId> stolen;
  std::vector<Entry> to_load;
  const EncoderOutput encoder{sequence.encoder.length, hit.encoded};
  layout.for_live_entries(layout.at(hit.tokens, encoder), hit.tokens, [&](const Entry& entry) {
    auto [group, index, block, written] = entry;
    const bool encoded = encoder.length && layout.groups[group].encoded();
    if (encoded ? !encoder.reused : block < 0 || block > last)
      return needs.push_back({Need::kBlank, group, index, kNoPage});
    NodeId node = !encoded                          ? node_of(block)
                  : block < std::ssize(hit.encoder) ? hit.encoder[block]
                                                    : kNoNode;
    PageId id = node == kNoNode ? kNoPage : pages.tree.page(node, group);
    if (!pages.usable(id)) {
      to_load.push_back(entry);
      if (!encoded && !layout.groups[group].state()) in_tree = std::min(in_tree, block);
      return needs.push_back({Need::kLoad, group, index, kNoPage});
    }
    bool copied = written && !sequence.read_only;
    const Page& page = pages[id];
    if (copied && steal && page.on_device() && !page.users && !page.host_users) {
      stolen.push_back(id);
      copied = false;
    }
    needs.push_back({copied ? Need::kCopy : Need::kShare, group, index, id});
  });
  count_reuse(sequence, hit, needs);
  // Allocation prunes the tree, so the tip is held first.
  NodeId state_node = hit.tokens && hit.tokens % layout.block_tokens == 0 && in_tree == whole
                          ? node_of(last)
                          : kNoNode;
  sequences.set_tip(sequence,
                    in_tree ? hit.path[in_tree - 1] : pages.tree.open_root(sequence.scope));
  Outcome outcome = place(sequence, promise, needs, hit.tokens, hit.tokens);
  if (outcome != Outcome::kDone) {
    sequences.set_tip(sequence, kNoNode);
    return outcome;
  }
  sequence.encoder = encoder;
  for (PageId id : stolen) pages.withdraw(id);
  if (state_node != kNoNode && layout.has_state()) sequence.snapshots.push_back(state_node);
  sequence.shared = hit.path.size() * layout.block_tokens;
  pages.policy->arrived(sequence);
  sequence.to_load = std::move(to_load);
  sequence.blank = false;
  sequence.filled = false;
  return outcome;
}

Outcome Admission::admit(Sequence& sequence, const Promise& promise, int limit) {
  // A match does not survive an attempt, whose evictions prune the tree.
  auto attempt = [&](bool copies, bool steal) {
    return admit_hit(sequence, promise, match(pages, sequence, limit, copies), steal);
  };
  // Busy with nothing running: a copy's source is in the way of its own destination.
  auto stuck = [&](Outcome outcome) { return outcome == Outcome::kBusy && transfers.quiet(); };
  Outcome outcome = attempt(true, false);
  if (stuck(outcome)) outcome = attempt(true, true);
  if (stuck(outcome)) outcome = attempt(false, false);
  // A scattered hit can pin more slabs than computing it again would.
  if (outcome == Outcome::kNoRoom && !pages.pools[kDevice].uniform()) {
    int64_t with_hit = pages.ledger.shortfall;
    outcome = admit_hit(sequence, promise, Hit{}, false);
    pages.ledger.shortfall = std::min(pages.ledger.shortfall, with_hit);
  }
  return outcome;
}

Outcome Admission::admit_blank(Sequence& sequence, const Promise& promise) {
  int capacity = sequence.reserved
                     ? std::min(sequence.reserved + layout.extra_tokens, sequence.max_reserved)
                     : 0;
  std::vector<Need> needs;
  layout.for_live_entries(sequence.position(layout), capacity, [&](const Entry& entry) {
    needs.push_back({Need::kBlank, entry.group, entry.index, kNoPage});
  });
  Outcome outcome = place(sequence, promise, needs, sequence.committed, capacity);
  if (outcome != Outcome::kDone) return outcome;
  if (sequence.publishing) sequences.set_tip(sequence, pages.tree.open_root(sequence.scope));
  sequence.filled = false;
  sequence.blank = true;
  return outcome;
}

Outcome Admission::admit_fork(Sequence& child, Sequence& parent, const Promise& promise) {
  if (sequences.waiting(parent)) return Outcome::kBusy;
  int capacity = std::min({parent.blocks * layout.block_tokens,
                           parent.committed + layout.extra_tokens, child.max_reserved});
  std::vector<Need> needs;
  child.encoder = parent.encoder;
  layout.for_live_entries(parent.position(layout), capacity, [&](const Entry& entry) {
    if (layout.draft_state(entry))
      return needs.push_back({Need::kBlank, entry.group, entry.index, kNoPage});
    needs.push_back({entry.written ? Need::kCopy : Need::kShare, entry.group, entry.index,
                     parent.holdings[entry.group].pages[entry.index]});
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
  sequences.set_tip(child, parent.tip);
  parent.waits = child.waits;  // It must not write its tail while that is being copied.
  sequences.wait_for(child, parent.fence);
  return outcome;
}

Outcome Admission::admit_from_host(Sequence& sequence, const Promise& promise) {
  std::vector<Need> needs;
  int capacity = sequence.blocks * layout.block_tokens;
  layout.for_live_entries(sequence.position(layout), capacity, [&](const Entry& entry) {
    PageId id = sequence.holdings[entry.group].pages[entry.index];
    needs.push_back({Need::kShare, entry.group, entry.index, id});
  });
  Outcome outcome = place(sequence, promise, needs, sequence.committed, capacity);
  if (outcome == Outcome::kNoRoom && !pages.pools[kDevice].uniform() && fits(promise, {})) {
    // Only its scattered device copies are in the way; loaded again, they lie together.
    for (const Need& need : needs) {
      const Page& page = pages[need.page];
      if (page.on_device() && page.on_host() && !page.in_use(kDevice))
        pages.evict(need.page, kDevice);
    }
    outcome = place(sequence, promise, needs, sequence.committed, capacity);
  }
  return outcome;
}

void Admission::keep_loaded(Sequence& sequence, std::span<const bool> loaded) {
  int good_blocks = INT32_MAX;
  for (size_t i = 0; i < std::min(loaded.size(), sequence.to_load.size()); ++i) {
    if (loaded[i]) continue;
    const Entry& entry = sequence.to_load[i];
    if (layout.groups[entry.group].encoded()) {
      sequence.encoder_stored.clear();
      continue;
    }
    size_t index = entry.block * layout.size() + entry.group;
    if (index < sequence.stored.size()) sequence.stored[index] = false;
    good_blocks = std::min(good_blocks, entry.block);
  }
  sequence.filled = !sequences.damaged(sequence);
  publisher.publish_blocks(sequence, good_blocks);
  sequence.filled = false;
}

void Admission::arrive(Sequence& sequence, bool filled) {
  sequences.unpin_on_host(sequence);
  sequence.filled |= filled;
  sequence.snapshot_due =
      layout.has_state() && (!sequence.to_load.empty() || sequence.reused[kHost]);
  sequence.to_load.clear();
  publisher.publish_encoder(sequence);
  publisher.publish_blocks(sequence);
}

}  // namespace kvflow
