#include "books/admission.h"

#include <ranges>

namespace kvflow {

// A dry run of `place`: it changes nothing, not even the eviction order.
bool Admission::fits(const Promise& promise, const Needs& needs) {
  const Pool& pool = pages.pools[kDevice];
  Promise more(layout.size()), shared(layout.size());
  for (const Need& need : needs.others) ++more[need.group];
  if (pool.uniform()) {  // There is often room even if nothing were shared.
    Promise most = more;
    for (int group = 0; group < layout.size(); ++group) {
      if (!needs.at_hand.empty()) most[group] += needs.at_hand[group].size();
      most[group] = std::max(most[group], promise.at(group));
    }
    if (pages.ledger.fits(most)) return true;
  }
  std::vector<std::pair<int, int>> slabs;
  BlockRange seen{0, 0};  // The slots of the latest slab.
  auto share = [&](const Page& page, int group) {
    shared[group] += page.users > 0;
    if (pool.uniform() || !page.on_device() || seen.contains(page.slot)) return;
    const int slab = pool.slab_of(group, page.slot);
    seen = {slab * pool.per_slab(group), (slab + 1) * pool.per_slab(group)};
    if (!pool.pinned_in(slab)) slabs.emplace_back(slab, group);
  };
  for (int group = 0; group < std::ssize(needs.at_hand); ++group, seen = {0, 0}) {
    for (PageId id : needs.at_hand[group]) {
      if (id != kNoPage) ++more[group], share(pages[id], group);
    }
  }
  for (const Need& need : needs.others) {
    if (need.kind == Need::kShare) seen = {0, 0}, share(pages[need.page], need.group);
  }
  std::ranges::sort(slabs);
  slabs.erase(std::unique(slabs.begin(), slabs.end()), slabs.end());
  std::vector<int> claims(layout.size());
  for (auto [slab, group] : slabs) ++claims[group];
  for (int group = 0; group < layout.size(); ++group) {
    more[group] = std::max(more[group], promise.at(group)) -
                  shared[group] * layout.groups[group].charged_once();
  }
  return pages.ledger.fits(more, claims);
}

// Gives the sequence its pinned and its fresh pages, and starts the copies into them.
void Admission::fill_tables(Sequence& sequence, Needs& needs, std::span<const PageId> fresh,
                            int capacity) {
  for (int group = 0; group < layout.size(); ++group) {
    Holding& holding = sequence.holdings[group];
    holding.pages.clear();
    if (!needs.at_hand.empty()) holding.pages.swap(needs.at_hand[group]);
    holding.pages.resize(layout.kind(group).table_length(layout.at(capacity, sequence.encoder)));
    holding.slots.reserve(holding.pages.capacity());
    holding.slots.resize(holding.pages.size());
    holding.note_change(0, holding.pages.size());
    Slot* slot = holding.slots.data();
    Ticket awaited = kNoTicket;
    for (PageId id : holding.pages) {
      const Page& page = pages[id];  // The null page's record has slot 0.
      *slot++ = page.slot;
      if (page.pending != awaited) sequences.wait_for(sequence, awaited = page.pending);
    }
  }
  auto next = fresh.begin();
  for (const Need& need : needs.others) {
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
    sequence.holdings[need.group].slots[need.index] = pages[id].slot;
  }
}

// Promises, pins and allocates for `needs`, and starts their copies.
Outcome Admission::place(Sequence& sequence, const Promise& promise, Needs&& needs, int committed,
                         int capacity) {
  if (!fits(promise, needs)) return Outcome::kNoRoom;
  std::vector<Wanted> wanted;
  std::vector<int> counts(layout.size());
  std::vector<std::pair<PageId, Tier>> sources;
  // An attempt that fails is no use of a page. If it earned the page another write to the host,
  // each retry could start one, and wait for it, for ever.
  std::vector<PageId> written;
  for (const Need& need : needs.others) {
    const Page& page = pages[need.page];
    if (page.written) written.push_back(need.page);
    ++counts[need.group];
    if (need.kind != Need::kShare || !page.on_device()) {
      if (wanted.empty() || wanted.back().group != need.group) wanted.push_back({need.group, 0});
      ++wanted.back().pages;
    }
    if (need.kind != Need::kCopy) continue;
    bool readable = page.readable_on_device();
    if (!readable && !page.on_host()) return Outcome::kBusy;
    sources.emplace_back(need.page, readable ? kDevice : kHost);
  }
  for (int group = 0; group < layout.size(); ++group) {
    if (!needs.at_hand.empty()) counts[group] += pages.pin(needs.at_hand[group]);
    sequence.holdings[group].promised = promise[group];
    sequences.charge(sequence, group, counts[group]);
  }
  for (const Need& need : needs.others) {
    if (need.kind == Need::kShare) pages.pin(need.page);
  }
  for (auto [id, tier] : sources) {
    pages.mark_busy(id, tier, 1);
    pages.touch(id);
  }
  for (PageId id : written) pages.set_written(id, true);
  std::vector<PageId> fresh;
  bool placed = wanted.empty() || allocator.allocate(wanted, fresh);
  if (placed) {
    fill_tables(sequence, needs, fresh, capacity);
    for (int group = 0; group < layout.size(); ++group) {
      sequence.holdings[group].count = counts[group];
      sequence.holdings[group].stale_end = layout.kind(group).stale(layout.at(committed)).end;
    }
    sequence.residence = Residence::kDevice;
    sequence.blocks = layout.blocks_for(capacity);
    sequence.committed = committed;
    sequence.next_stale = sequence.plain_reserves_end = sequence.plain_commits_end = 0;
    sequence.reserved = std::max(sequence.reserved, committed);
    sequence.failures_seen = 0;
  } else {
    // The hit is unpinned until the next attempt, and writes left queued would take its host slots.
    auto only_on_host = [&](const Need& need) {
      return need.page != kNoPage && !pages[need.page].on_device();
    };
    if (std::ranges::any_of(needs.others, only_on_host)) allocator.write_dirty(false);
    for (const Need& need : needs.others | std::views::reverse) {
      if (need.kind == Need::kShare) pages.unpin(need.page);
    }
    for (std::vector<PageId>& table : needs.at_hand | std::views::reverse) {
      std::erase(table, kNoPage);
      std::ranges::reverse(table);
      pages.unpin(table);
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
  sequence.reused = {hit.tokens, 0, 0};
  auto from_below = [&](const Need& need) {
    return need.kind == Need::kLoad || !pages[need.page].on_device();
  };
  if (!hit.tokens || std::ranges::none_of(needs, from_below)) return;
  std::vector<uint8_t> sources(layout.blocks_for(hit.tokens));
  sequence.reused = {};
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
  Needs all;
  std::vector<Need>& needs = all.others;
  std::vector<PageId> stolen;
  std::vector<Entry> to_load;
  const EncoderOutput encoder{sequence.encoder.length, hit.encoded};
  auto add_need = [&](const Entry& entry) {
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
    if (copied && steal && page.on_device() && !page.users && !page.held_on_host) {
      stolen.push_back(id);
      copied = false;
    }
    needs.push_back({copied ? Need::kCopy : Need::kShare, group, index, id});
  };
  const int in_path = in_tree;
  if (in_path) all.at_hand.resize(layout.size());
  layout.for_live_ranges(layout.at(hit.tokens, encoder), hit.tokens, [&](EntryRange range) {
    const int group = range.group;
    int index = range.begin;
    if (index < in_path && layout.groups[group].paged()) {
      std::vector<PageId>& table = all.at_hand[group];
      table.reserve(layout.blocks_for(sequence.prompt_length) + 16);
      table.resize(std::min(range.end, in_path));
      for (const int end = table.size(); index < end; ++index) {
        const PageId id = pages.tree.page(hit.path[index], group);
        if (pages.usable(id) && pages[id].on_device() && !pages[id].written)
          table[index] = id;
        else
          add_need(range[index]);
      }
    }
    for (; index < range.end; ++index) add_need(range[index]);
  });
  count_reuse(sequence, hit, needs);
  // Allocation prunes the tree, so the tip is held first.
  NodeId state_node = hit.tokens && hit.tokens % layout.block_tokens == 0 && in_tree == whole
                          ? node_of(last)
                          : kNoNode;
  sequences.set_tip(sequence,
                    in_tree ? hit.path[in_tree - 1] : pages.tree.open_root(sequence.scope));
  Outcome outcome = place(sequence, promise, std::move(all), hit.tokens, hit.tokens);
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
  Outcome outcome =
      place(sequence, promise, {.others = std::move(needs)}, sequence.committed, capacity);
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
  Outcome outcome = place(child, promise, {.others = std::move(needs)}, parent.committed, capacity);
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
  Outcome outcome = place(sequence, promise, {.others = needs}, sequence.committed, capacity);
  if (outcome == Outcome::kNoRoom && !pages.pools[kDevice].uniform() && fits(promise, Needs{})) {
    // Only its scattered device copies are in the way; loaded again, they lie together.
    for (const Need& need : needs) {
      const Page& page = pages[need.page];
      if (page.on_device() && page.on_host() && !page.in_use()) pages.evict(need.page, kDevice);
    }
    outcome = place(sequence, promise, {.others = needs}, sequence.committed, capacity);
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
