#include "books/match.h"

#include "books/encoder_chain.h"

namespace kvflow {
namespace {

class Matcher {
 public:
  Matcher(const PageDirectory& pages, const Sequence& sequence, int limit, bool copies)
      : pages_(pages),
        layout_(pages.layout),
        tree_(pages.tree),
        block_tokens_(layout_.block_tokens),
        groups_(layout_.size()),
        sequence_(sequence),
        limit_(limit),
        copies_(copies),
        root_(tree_.find_root(sequence.scope)) {}

  Hit run() {
    if (sequence_.encoder.length && !(hit_ = match_encoder(pages_, sequence_, true)).encoded)
      return {};
    if (root_ != kNoNode)
      tree_.follow(root_, tokens(0, limit_ - limit_ % block_tokens_), hit_.path);
    int blocks = measure_groups();
    // Not monotonic: a window or a snapshot may allow a length and forbid a shorter one.
    for (; blocks >= 0 && !hit_.tokens; --blocks) {
      int start = blocks * block_tokens_;
      if (auto [node, length] = partial_after(blocks); length && can_resume(start + length)) {
        hit_.tokens = start + length;
        hit_.partial = node;
      } else if (blocks && can_resume(start)) {
        hit_.tokens = start;
      }
    }
    return std::move(hit_);
  }

 private:
  Tokens tokens(int block, int length) const {
    return Tokens(sequence_.tokens).subspan(block * block_tokens_, length);
  }

  bool in_memory(size_t block, int group) const {
    return block < hit_.path.size() && pages_.usable(tree_.page(hit_.path[block], group));
  }

  bool in_store(size_t block, int group) const {
    size_t index = block * groups_ + group;
    return index < sequence_.stored.size() && sequence_.stored[index];
  }

  // Returns the most whole blocks that the groups which keep every block allow.
  int measure_groups() {
    int blocks = std::min<int>(limit_ / block_tokens_,
                               std::max(hit_.path.size(), sequence_.stored.size() / groups_));
    for (int group = 0; group < groups_; ++group) {
      const bool full = layout_.groups[group].full();
      const bool takes_memory = copies_ || !layout_.groups[group].state();
      CachedBlocks& cached = cached_.emplace_back(blocks);
      if (layout_.groups[group].encoded()) continue;
      int block = 0;
      while (takes_memory && block < blocks && in_memory(block, group)) ++block;
      cached.add_first(block);
      for (; block < blocks; ++block) {
        if (in_memory(block, group) ? takes_memory : in_store(block, group))
          cached.add(block);
        else if (full)
          blocks = block;
      }
    }
    return blocks;
  }

  bool can_resume(int tokens) const {
    for (int group : layout_.token_groups) {
      if (!layout_.kind(group).can_resume(layout_.at(tokens), cached_[group])) return false;
    }
    return true;
  }

  bool complete(NodeId node) const {
    return std::ranges::all_of(layout_.token_groups,
                               [&](int group) { return pages_.usable(tree_.page(node, group)); });
  }

  // The best start of one more block: its node, or none if a store has it, and its length.
  std::pair<NodeId, int> partial_after(int blocks) const {
    int room = std::min(limit_ - blocks * block_tokens_, block_tokens_ - 1);
    std::pair<NodeId, int> best{kNoNode, 0};
    if (room <= 0) return best;
    if (copies_ && root_ != kNoNode && blocks <= std::ssize(hit_.path)) {
      NodeId parent = blocks ? hit_.path[blocks - 1] : root_;
      best = layout_.has_state() ? snapshot_under(parent, tokens(blocks, room))
                                 : closest_under(parent, tokens(blocks, room));
    }
    bool stored = !layout_.has_state() && best.second < room;
    for (int group : layout_.token_groups) stored = stored && in_store(blocks, group);
    return stored ? std::pair{kNoNode, room} : best;
  }

  std::pair<NodeId, int> closest_under(NodeId parent, Tokens wanted) const {
    std::pair<NodeId, int> best{kNoNode, 0};
    for (NodeId node : tree_.neighbours(parent, wanted)) {
      if (node == kNoNode) continue;
      int length = common_length(tree_.tokens(node), wanted);
      if (length > best.second && complete(node)) best = {node, length};
    }
    return best;
  }

  // A state cannot be cut short, so the node must end within the prompt.
  std::pair<NodeId, int> snapshot_under(NodeId parent, Tokens wanted) const {
    while (!wanted.empty()) {
      auto [before, after] = tree_.neighbours(parent, wanted);
      if (after != kNoNode && std::ranges::equal(tree_.tokens(after), wanted) && complete(after)) {
        return {after, wanted.size()};
      }
      wanted = wanted.first(before == kNoNode ? 0 : common_length(tree_.tokens(before), wanted));
    }
    return {kNoNode, 0};
  }

  const PageDirectory& pages_;
  const Layout& layout_;
  const PrefixTree& tree_;
  const int block_tokens_, groups_;
  const Sequence& sequence_;
  const int limit_;
  const bool copies_;
  const NodeId root_;
  std::vector<CachedBlocks> cached_;  // By group.
  Hit hit_;
};

}  // namespace

Hit match_encoder(const PageDirectory& pages, const Sequence& sequence, bool stores) {
  const EncoderChain chain(pages.layout, sequence);
  std::vector<NodeId> path = chain.path(pages.tree);
  size_t page = 0;
  for (int block = 0; block < chain.blocks; ++block) {
    for (int group : pages.layout.encoder_groups) {
      bool stored =
          stores && page < sequence.encoder_stored.size() && sequence.encoder_stored[page];
      ++page;
      if (stored) continue;
      if (block >= std::ssize(path) || !pages.usable(pages.tree.page(path[block], group)))
        return {};
    }
  }
  Hit hit;
  hit.encoded = true;
  hit.encoder = std::move(path);
  return hit;
}

Hit match(const PageDirectory& pages, const Sequence& sequence, int limit, bool copies) {
  return Matcher(pages, sequence, std::min(limit, sequence.known()), copies).run();
}

}  // namespace kvflow
