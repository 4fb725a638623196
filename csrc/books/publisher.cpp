#include "books/publisher.h"

#include "books/encoder_chain.h"

namespace kvflow {

inline NodeId Publisher::find_or_add(NodeId parent, Tokens tokens) {
  PrefixTree& tree = pages.tree;
  if (!tree[parent].children()) return tree.add(parent, tokens);
  auto [before, after] = tree.neighbours(parent, tokens);
  if (after != kNoNode && std::ranges::equal(tree.tokens(after), tokens)) return after;
  NodeId node = tree.add(parent, tokens);
  // The new block serves every hit that an earlier start of it could, unless that has a state.
  if (before != kNoNode && !layout.has_state() &&
      common_length(tree.tokens(before), tokens) == tree[before].length) {
    tree[node].priority = tree[before].priority;
    pages.remove_leaf(before, Removal::kObsolete);
  }
  return node;
}

inline bool Publisher::share(Sequence& sequence, int group, int index, NodeId node) {
  Holding& holding = sequence.holdings[group];
  PageId own = holding.pages[index], theirs = pages.tree.page(node, group);
  if (own == kNoPage || own == theirs) return false;
  if (theirs == kNoPage || !pages.may_pin(theirs)) {
    pages.publish(own, node, sequence.fence);
    return false;
  }
  pages.pin(theirs);
  sequences.wait_for(sequence, pages[theirs].pending);
  holding.pages[index] = theirs;
  holding.slots[index] = pages[theirs].slot;
  sequences.unpin(sequence, {&own, 1});
  return true;
}

void Publisher::publish_encoder(Sequence& sequence) {
  if (!sequence.encoder.length || !sequence.publishing || !sequence.filled) return;
  if (!sequence.position(layout).encoded()) return;
  const EncoderChain chain(layout, sequence);
  NodeId node = pages.tree.open_root(chain.scope);
  for (int block = 0; block < chain.blocks; ++block) {
    node = find_or_add(node, chain.tokens);
    pages.tree[node].encoded = true;
    for (int group : layout.encoder_groups) share(sequence, group, block, node);
  }
  for (int group : layout.encoder_groups) sequence.holdings[group].note_change(0, chain.blocks);
}

// Below a leaf nothing can be found, and nobody has a page to share.
NodeId Publisher::publish_run(const Sequence& sequence, NodeId leaf, BlockRange blocks) {
  const int size = layout.block_tokens;
  added.resize(blocks.end - blocks.begin);
  pages.tree.add_run(
      leaf, Tokens(sequence.tokens).subspan(blocks.begin * size, added.size() * size), added);
  for (int block = blocks.begin; block < blocks.end && block + 1 < std::ssize(sequence.keys);
       ++block)
    pages.tree.set_key(added[block - blocks.begin], sequence.keys[block + 1]);
  for (int group : layout.block_groups) {
    const PageId* own = &sequence.holdings[group].pages[blocks.begin];
    for (NodeId node : added) {
      if (PageId id = *own++; id != kNoPage) pages.attach(id, node, sequence.fence);
    }
  }
  return added.back();
}

void Publisher::publish_blocks(Sequence& sequence, int max_blocks) {
  if (!sequence.publishing || !sequence.filled) return;
  int end =
      std::min(std::min(sequence.committed, sequence.known()) / layout.block_tokens, max_blocks);
  NodeId node = sequence.tip;
  const int begin = sequence.published;
  if (begin >= end) return;
  bool swapped = false;
  int block = begin;
  for (; block < end && (pages.tree[node].children() || end - begin == 1); ++block) {
    node = find_or_add(
        node, Tokens(sequence.tokens).subspan(block * layout.block_tokens, layout.block_tokens));
    for (int group : layout.block_groups) swapped |= share(sequence, group, block, node);
  }
  if (block < end) node = publish_run(sequence, node, {block, end});
  pages.policy->published(sequence, {begin, end});
  if (swapped) {
    for (int group : layout.block_groups) sequence.holdings[group].note_change(begin, end);
  }
  sequences.set_tip(sequence, node);
}

// Nothing will write the last block or the state again, so they are given away, not copied.
void Publisher::publish_tail(Sequence& sequence) {
  if (!sequence.publishing || !sequence.filled || !sequence.committed) return;
  int end = std::min(sequence.committed, sequence.known());
  bool state_exact = sequence.state_exact && end == sequence.reserved;
  if (layout.has_state() && !state_exact) return;
  int block = end / layout.block_tokens;
  Tokens tail =
      Tokens(sequence.tokens).subspan(block * layout.block_tokens, end % layout.block_tokens);
  NodeId node = sequence.tip;
  if (!tail.empty()) {
    for (int group : layout.block_groups) {
      if (sequence.holdings[group].pages[block] == kNoPage) return;
    }
    for (int group : layout.token_groups) {
      PageId last = sequence.holdings[group].pages[layout.groups[group].state() ? 0 : block];
      NodeId shared = sequence.read_only ? pages[last].node : kNoNode;
      if (shared != kNoNode) return sequences.set_tip(sequence, shared);
    }
    NodeId longer = pages.tree.neighbours(node, tail)[1];
    bool covered = !layout.has_state() && longer != kNoNode &&
                   common_length(pages.tree.tokens(longer), tail) == std::ssize(tail);
    for (int group : layout.block_groups)
      covered = covered && pages.usable(pages.tree.page(longer, group));
    if (covered) return;
    node = find_or_add(node, tail);
  }
  for (int group : layout.token_groups) {
    bool state = layout.groups[group].state();
    if (!state && tail.empty()) continue;
    if (PageId theirs = pages.tree.page(node, group); theirs != kNoPage)
      pages.touch(theirs);
    else
      pages.publish(sequence.holdings[group].pages[state ? 0 : block], node, sequence.fence);
  }
  sequences.set_tip(sequence, node);
}

// A snapshot is a bonus: it is promised no room, and is tried once more at the next reserve.
void Publisher::take_snapshot(Sequence& sequence) {
  sequence.snapshot_due = false;
  if (!sequence.publishing || !sequence.state_exact || sequence.reserved != sequence.committed)
    return;
  NodeId node = sequence.tip;
  if (!sequence.committed ||
      int64_t{pages.tree[node].depth} * layout.block_tokens != sequence.committed)
    return;
  if (sequence.snapshots.empty() || sequence.snapshots.back() != node)
    sequence.snapshots.push_back(node);
  for (int group : layout.state_groups) {
    // One that many prompts resume from is taken again, or each would read it from the host.
    const PageId taken = pages.tree.page(node, group);
    if (taken != kNoPage && (pages[taken].on_device() || pages.tree[node].children() < 2)) continue;
    std::vector<PageId> fresh;
    if (!allocator.allocate(std::array{Wanted{group, 1}}, fresh, false)) {
      sequence.snapshot_due = true;
      return;
    }
    PageId snapshot = fresh[0];
    Ticket copy = transfers.copy(sequence.holdings[group].pages[0], snapshot);
    pages.publish(snapshot, node, copy);
    pages.policy->snapshot_taken(sequence, snapshot);
    pages.unpin(snapshot);
    sequences.wait_for(sequence, copy);
  }
  allocator.work_ahead();
}

int Publisher::snapshot_position(const Sequence& sequence) const {
  if (!layout.has_state() || !sequence.publishing) return 0;
  if (sequence.shared > sequence.committed) return sequence.shared;
  int last_boundary = (sequence.prompt_length - 1) / layout.block_tokens * layout.block_tokens;
  return last_boundary > sequence.committed ? last_boundary : 0;
}

}  // namespace kvflow
