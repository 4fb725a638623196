// The blocks that requests have used again, which a shared store may have lost meanwhile.
#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "index/prefix_tree.h"

namespace kvflow {

// A block stands in it once, however often it is used, so it is never longer than the tree.
class ReuseLog {
 public:
  // Notes the first `blocks` blocks on the way to `tip`, head first.
  void note(const PrefixTree& tree, NodeId tip, uint32_t blocks) {
    const auto before = std::ssize(nodes_);
    for (NodeId node = tip; node != kNoNode && tree[node].depth; node = tree[node].parent) {
      const auto at = static_cast<size_t>(node);
      if (at >= is_noted_.size()) is_noted_.resize(2 * at + 1);
      if (tree[node].depth > blocks || is_noted_[at]) continue;
      is_noted_[at] = true;
      nodes_.push_back(node);
    }
    std::reverse(nodes_.begin() + before, nodes_.end());
  }

  // The one that has waited longest. It may have been removed from the tree since.
  NodeId take() {
    const NodeId node = nodes_.front();
    nodes_.pop_front();
    is_noted_[static_cast<size_t>(node)] = false;
    return node;
  }

  bool empty() const { return nodes_.empty(); }

 private:
  std::deque<NodeId> nodes_;
  std::vector<bool> is_noted_;
};

}  // namespace kvflow
