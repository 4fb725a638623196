#include "eviction/resume_points.h"

namespace kvflow {

// How many blocks before its end a prompt may be taken up again: a chat template's last tokens
// change, and so does the question after a document.
int ResumePoints::margin(int tokens) const {
  constexpr int kMostTokens = 1024;
  return layout.blocks_for(std::min(kMostTokens, tokens / 4));
}

void ResumePoints::give_up(PageId id) {
  if (id == kNoPage || ranking.marks[id].fork) return;
  ranking.marks[id].resume_point = false;
  ranking.set_spare(id, true);
}

// `end` is the last whole block that the prompt matches. Gives up the ending that it replaces.
Descent ResumePoints::descent(const Sequence& sequence, NodeId end) {
  const PrefixTree& tree = pages.tree;
  if (!tree[end].children()) return Descent::kExtends;
  NodeId last = end;
  for (int left = margin(sequence.shared); tree[last].children(); --left) {
    if (tree[last].children() > 1 || !left) return Descent::kForks;
    last = tree[last].child;
    if (tree[last].sequences) return Descent::kForks;
  }
  Tokens rest = Tokens(sequence.tokens).subspan(tree[end].depth * layout.block_tokens);
  const bool extends =
      tree[last].parent == end && common_length(tree.tokens(last), rest) == tree[last].length;
  // The same prompt again may well be followed by the same answer.
  if (extends && sequence.committed + 1 >= sequence.prompt_length) return Descent::kNone;
  for (NodeId node = last; node != end; node = tree[node].parent) {
    for (int group = 0; group < layout.size(); ++group) {
      if (!layout.groups[group].full() || !tree.whole(node)) give_up(tree.page(node, group));
    }
  }
  return extends ? Descent::kExtends : Descent::kRewrites;
}

void ResumePoints::arrived(const Sequence& sequence) {
  Notes& notes = Notes::of(sequence);
  const PrefixTree& tree = pages.tree;
  const int block = layout.block_tokens;
  notes.resumed_block = std::min(sequence.committed, sequence.shared) / block;
  NodeId end = sequence.tip;
  while (end != kNoNode && static_cast<int>(tree[end].depth) * block < sequence.shared)
    end = tree.find(end, Tokens(sequence.tokens).subspan(tree[end].depth * block, block));
  notes.descent = end == kNoNode || !tree[end].depth ? Descent::kNone : descent(sequence, end);
}

std::array<BlockRange, 2> ResumePoints::needed(const Sequence& sequence, int group) const {
  const Notes& notes = Notes::of(sequence);
  const int block = layout.block_tokens, prompt = sequence.prompt_length / block;
  const int shared = sequence.shared / block;
  const bool forks = notes.descent == Descent::kForks;
  if (!layout.groups[group].state()) {
    auto from = [&](int blocks) { return layout.kind(group).stale(layout.at(blocks * block)).end; };
    return {{{from(std::max(0, prompt - margin(sequence.prompt_length))), prompt + 1},
             {from(shared), forks ? shared + 1 : 0}}};
  }
  const BlockRange fork{shared - 1, forks ? shared : 0};
  // A conversation that sent the last answer back will send this one too.
  if (notes.descent == Descent::kExtends && sequence.committed > sequence.prompt_length &&
      pages.tree.page(sequence.tip, group) != kNoPage)
    return {{{}, fork}};
  // Otherwise, the snapshots near the prompt's end, and one to fall back on.
  int begin = 0;
  for (NodeId node : sequence.snapshots) {
    int depth = pages.tree[node].depth;
    if (depth <= prompt - margin(sequence.prompt_length)) begin = depth - 1;
  }
  return {{{begin, prompt}, fork}};
}

void ResumePoints::went_stale(const Sequence& sequence, int group, BlockRange blocks) {
  const auto [near_end, fork] = needed(sequence, group);
  for (int block = blocks.begin; block < blocks.end; ++block) {
    const PageId id = sequence.holdings[group].pages[block];
    Ranking::Marks& marks = ranking.marks[id];
    marks.resume_point |= near_end.contains(block);
    marks.fork |= fork.contains(block);
    ranking.set_spare(id, !marks.resume_point && !marks.fork);
  }
}

// A long prompt's own snapshots must not crowd out those that are needed.
void ResumePoints::snapshot_taken(const Sequence& sequence, PageId id) {
  if (sequence.snapshots.size() < 2) return;
  const NodeId before = sequence.snapshots.end()[-2];
  const int group = pages[id].group, block = pages.tree[before].depth - 1;
  const auto [near_end, fork] = needed(sequence, group);
  if (!near_end.contains(block) && !fork.contains(block)) give_up(pages.tree.page(before, group));
}

std::vector<PageId> ResumePoints::leaving(const Sequence& sequence) {
  const PrefixTree& tree = pages.tree;
  std::vector<PageId> points;
  for (int group = 0; group < layout.size(); ++group) {
    const bool full = layout.groups[group].full();
    if (full && ranking.marks.untouched()) continue;
    for (PageId id : sequence.holdings[group].pages) {
      if (ranking.marks.get(id).spare) ranking.set_spare(id, false);
      if (!full) ranking.marks[id].resume_point = true;
    }
    if (full || sequence.tip == kNoNode) continue;
    // Back to where the conversation's last turn would have been resumed.
    const auto [near_end, fork] = needed(sequence, group);
    const int first = Notes::of(sequence).resumed_block - margin(sequence.shared) -
                      layout.blocks_for(layout.kind(group).reach()) - 2;
    for (NodeId node = sequence.tip; node != kNoNode; node = tree[node].parent) {
      const int block = static_cast<int>(tree[node].depth) - 1;
      if (block < std::max(first, 0)) break;
      const PageId id = tree.page(node, group);
      if (id == kNoPage || pages[id].users) continue;
      ranking.marks[id].fork |= fork.contains(block);
      if (node == sequence.tip || near_end.contains(block) || fork.contains(block)) {
        ranking.marks[id].resume_point = true;
        ranking.set_spare(id, false);
        points.push_back(id);
      } else {
        give_up(id);
      }
    }
  }
  return points;
}

void ResumePoints::ended(const Sequence& sequence) {
  const PrefixTree& tree = pages.tree;
  // Only its own tip, or the node that leads to it, may hold on to each.
  for (NodeId node = sequence.tip; node != kNoNode; node = tree[node].parent) {
    if (tree[node].children() + tree[node].sequences > 1) return;
    for (PageId id : tree.pages(node)) give_up(id);
  }
}

}  // namespace kvflow
