// Putting a request's complete pages where others can find them.
#include <utility>

#include "books/books.h"

namespace kvflow {

NodeId Books::find_or_add(NodeId parent, Tokens tokens) {
  PrefixTree& tree = pages.tree;
  if (!tree[parent].children) return tree.add(parent, tokens);
  auto [before, after] = tree.neighbours(parent, tokens);
  if (after != kNoNode && std::ranges::equal(tree.tokens(after), tokens)) return after;
  NodeId node = tree.add(parent, tokens);
  // The new block serves every hit that an earlier start of it could, unless that has a state.
  if (before != kNoNode && recurrent_groups_.empty() &&
      common_length(tree.tokens(before), tokens) == tree[before].length) {
    tree[node].priority = tree[before].priority;
    pages.remove_leaf(before, Removal::kObsolete);
  }
  return node;
}

void Books::publish_blocks(Sequence& sequence, int max_blocks) {
  if (!sequence.publishing || !sequence.filled) return;
  int end = std::min(std::min(sequence.committed, sequence.known()) / block_tokens, max_blocks);
  NodeId node = sequence.tip;
  const int begin = sequence.published;
  if (begin >= end) return;
  bool swapped = false;
  for (int block = begin; block < end; ++block) {
    node = find_or_add(node, Tokens(sequence.tokens).subspan(block * block_tokens, block_tokens));
    for (int group : attention_groups_) {
      Holding& holding = sequence.holdings[group];
      PageId own = holding.pages[block], theirs = pages.tree.page(node, group);
      if (own == kNoPage || own == theirs) continue;
      if (theirs != kNoPage && pages.may_pin(theirs)) {
        pages.pin(theirs);
        wait_for(sequence, pages[theirs].pending);
        holding.pages[block] = theirs;
        holding.slots[block] = pages[theirs].slot[kDevice];
        pages.unpin(own, sequence.fence);
        swapped = true;
      } else {
        pages.publish(own, node, sequence.fence);
        if (pages.adaptive) pages.adaptive->published(sequence, block, own);
      }
    }
  }
  if (swapped) {
    for (int group : attention_groups_) sequence.holdings[group].note_change(begin, end);
  }
  set_tip(sequence, node);
}

// Nothing will write the last block or the state again, so they are given away, not copied.
void Books::publish_tail(Sequence& sequence) {
  if (!sequence.publishing || !sequence.filled || !sequence.committed) return;
  int end = std::min(sequence.committed, sequence.known());
  bool state_exact = sequence.state_exact && end == sequence.reserved;
  if (!recurrent_groups_.empty() && !state_exact) return;
  int block = end / block_tokens;
  Tokens tail = Tokens(sequence.tokens).subspan(block * block_tokens, end % block_tokens);
  NodeId node = sequence.tip;
  if (!tail.empty()) {
    for (int group : attention_groups_) {
      if (sequence.holdings[group].pages[block] == kNoPage) return;
    }
    for (const Holding& holding : sequence.holdings) {
      NodeId shared = sequence.read_only ? pages[holding.pages.back()].node : kNoNode;
      if (shared != kNoNode) return set_tip(sequence, shared);
    }
    NodeId longer = pages.tree.neighbours(node, tail)[1];
    bool covered = recurrent_groups_.empty() && longer != kNoNode &&
                   common_length(pages.tree.tokens(longer), tail) == std::ssize(tail);
    for (int group : attention_groups_)
      covered = covered && pages.usable(pages.tree.page(longer, group));
    if (covered) return;
    node = find_or_add(node, tail);
  }
  for (int group = 0; group < groups(); ++group) {
    bool recurrent = pages.groups[group].recurrent;
    if (!recurrent && tail.empty()) continue;
    if (PageId theirs = pages.tree.page(node, group); theirs != kNoPage)
      pages.touch(theirs);
    else
      pages.publish(sequence.holdings[group].pages[recurrent ? 0 : block], node, sequence.fence);
  }
  set_tip(sequence, node);
}

// A snapshot is a bonus: it is promised no room, and is tried once more at the next reserve.
void Books::take_snapshot(Sequence& sequence) {
  sequence.snapshot_due = false;
  if (!sequence.publishing || !sequence.state_exact || sequence.reserved != sequence.committed)
    return;
  NodeId node = sequence.tip;
  if (!sequence.committed || int64_t{pages.tree[node].depth} * block_tokens != sequence.committed)
    return;
  if (sequence.snapshots.empty() || sequence.snapshots.back() != node)
    sequence.snapshots.push_back(node);
  for (int group : recurrent_groups_) {
    if (pages.tree.page(node, group) != kNoPage) continue;
    PageId snapshot = pages.allocate(group, pages.groups[group].page_bytes, false);
    if (snapshot == kNoPage) {
      sequence.snapshot_due = true;
      return;
    }
    Ticket copy = pages.copy(sequence.holdings[group].pages[0], snapshot);
    pages.publish(snapshot, node, copy);
    if (pages.adaptive) pages.adaptive->snapshot_taken(sequence, snapshot);
    pages.unpin(snapshot);
    wait_for(sequence, copy);
  }
  pages.write_ahead();
}

int Books::snapshot_position(const Sequence& sequence) const {
  if (recurrent_groups_.empty() || !sequence.publishing) return 0;
  if (sequence.shared > sequence.committed) return sequence.shared;
  int last_boundary = (sequence.prompt_length - 1) / block_tokens * block_tokens;
  return last_boundary > sequence.committed ? last_boundary : 0;
}

}  // namespace kvflow
