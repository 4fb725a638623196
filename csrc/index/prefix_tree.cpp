#include "index/prefix_tree.h"

#include <utility>

namespace kvflow {

PrefixTree::PrefixTree(int block_tokens, int groups)
    : block_tokens_(block_tokens), groups_(groups), tokens_(block_tokens), pages_(groups) {}

void PrefixTree::prepare(size_t nodes) {
  nodes_.prepare(nodes);
  tokens_.prepare(nodes);
  pages_.prepare(nodes);
}

NodeId PrefixTree::new_node() {
  NodeId id = ids_.take();
  nodes_.cover(id);
  tokens_.cover(id);
  pages_.cover(id);
  for (int group = 0; group < groups_; ++group) page(id, group) = kNoPage;
  return id;
}

NodeId PrefixTree::find_root(const std::string& scope) const {
  auto found = roots_.find(scope);
  return found == roots_.end() ? kNoNode : found->second;
}

NodeId PrefixTree::open_root(const std::string& scope) {
  NodeId& root = roots_[scope];
  if (root == kNoNode) {
    root = new_node();
    nodes_[root] = {kNoNode, root, kNoNode, 0, 0, 0, 0, 0};
    scopes_[root] = scope;
    if (keyed_) set_key(root);
  }
  return root;
}

NodeId PrefixTree::find_among_siblings(NodeId parent, Tokens tokens) const {
  const Siblings& siblings = forks_.at(parent);
  auto found = siblings.find(tokens);
  return found == siblings.end() ? kNoNode : *found;
}

std::array<NodeId, 2> PrefixTree::neighbours(NodeId parent, Tokens tokens) const {
  const Node& node = nodes_[parent];
  if (node.children == 0) return {};
  if (node.children == 1) {
    if (ByTokens{this}(node.only_child, tokens)) return {node.only_child, kNoNode};
    return {kNoNode, node.only_child};
  }
  const Siblings& siblings = forks_.at(parent);
  auto after = siblings.lower_bound(tokens);
  return {after == siblings.begin() ? kNoNode : *std::prev(after),
          after == siblings.end() ? kNoNode : *after};
}

NodeId PrefixTree::add(NodeId parent, Tokens tokens, const Key* key) {
  NodeId id = new_node();
  Node& above = nodes_[parent];
  nodes_[id] = {
      parent, above.root, kNoNode, 0, 0, above.depth + 1, static_cast<uint16_t>(tokens.size()), 0};
  std::memcpy(tokens_.row(id), tokens.data(), tokens.size_bytes());
  marks.retain(tokens);
  if (keyed_) set_key(id, key);
  if (++above.children == 1) {
    above.only_child = id;
    return id;
  }
  Siblings& siblings = forks_.try_emplace(parent, ByTokens{this}).first->second;
  if (above.children == 2) siblings.insert(std::exchange(above.only_child, kNoNode));
  siblings.insert(id);
  return id;
}

void PrefixTree::remove(NodeId leaf) {
  NodeId parent = nodes_[leaf].parent;
  if (parent == kNoNode) {
    roots_.erase(scopes_.extract(leaf).mapped());
  } else if (Node& above = nodes_[parent]; --above.children == 0) {
    above.only_child = kNoNode;
  } else {
    auto fork = forks_.find(parent);
    fork->second.erase(leaf);
    if (above.children == 1) {
      above.only_child = *fork->second.begin();
      forks_.erase(fork);
    }
  }
  marks.release(tokens(leaf));
  nodes_[leaf].root = kNoNode;
  ids_.give_back(leaf);
}

std::vector<NodeId> PrefixTree::subtree(NodeId top) const {
  std::vector<NodeId> found{top};
  for (size_t i = 0; i < found.size(); ++i) {
    const Node& node = nodes_[found[i]];
    if (node.children == 1) found.push_back(node.only_child);
    if (node.children > 1) {
      const Siblings& siblings = forks_.at(found[i]);
      found.insert(found.end(), siblings.begin(), siblings.end());
    }
  }
  return found;
}

std::vector<NodeId> PrefixTree::nodes() const {
  std::vector<NodeId> found;
  for (const auto& [scope, root] : roots_)
    std::ranges::copy(subtree(root), std::back_inserter(found));
  return found;
}

void PrefixTree::set_key(NodeId id, const Key* known) {
  keys_.cover(id);
  if (known) return void(keys_[id] = *known);
  NodeId parent = nodes_[id].parent;
  keys_[id] = parent == kNoNode ? sha256(scope(id).data(), scope(id).size())
                                : marks.extend(keys_[parent], tokens(id));
}

void PrefixTree::start_keys() {
  if (std::exchange(keyed_, true)) return;
  for (NodeId id : nodes()) set_key(id);
}

}  // namespace kvflow
