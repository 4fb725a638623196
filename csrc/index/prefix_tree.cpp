#include "index/prefix_tree.h"

#include <ranges>
#include <utility>

namespace kvflow {

constexpr size_t kMostRowsCompared = 64;

PrefixTree::PrefixTree(int block_tokens, int groups)
    : block_tokens_(block_tokens), groups_(groups), tokens_(block_tokens), pages_(groups) {}

void PrefixTree::prepare(size_t nodes) {
  nodes_.prepare(nodes);
  tokens_.prepare(nodes);
  pages_.prepare(nodes);
}

void PrefixTree::cover(NodeId id) {
  nodes_.cover(id);
  tokens_.cover(id);
  pages_.cover(id);
}

NodeId PrefixTree::find_root(const std::string& scope) const {
  auto found = roots_.find(scope);
  return found == roots_.end() || cleared(found->second) ? kNoNode : found->second;
}

NodeId PrefixTree::open_root(const std::string& scope) {
  NodeId& root = roots_[scope];
  if (root == kNoNode || cleared(root)) {
    cover(root = ids_.take());
    nodes_[root] = {.parent = kNoNode, .root = root};
    std::fill_n(pages_.row(root), groups_, kNoPage);
    scopes_[root] = {scope, clears_};
  }
  return root;
}

NodeId PrefixTree::find_among_siblings(NodeId parent, Tokens tokens) const {
  const Siblings& siblings = forks_.at(parent);
  auto found = siblings.find(tokens);
  return found == siblings.end() ? kNoNode : found->id;
}

void PrefixTree::follow(NodeId node, Tokens blocks, std::vector<NodeId>& path) const {
  const size_t size = block_tokens_, count = blocks.size() / size;
  while (path.size() < count) {
    if ((node = find(node, blocks.subspan(path.size() * size, size))) == kNoNode) return;
    path.reserve(count);
    path.push_back(node);
    // Most ids follow one another, and then their rows are compared at once.
    auto after = [node](size_t rows) { return NodeId(static_cast<size_t>(node) + rows); };
    const size_t most = std::min(kMostRowsCompared, count - path.size());
    size_t rows = 0;
    while (rows < most && nodes_[after(rows)].child == after(rows + 1)) ++rows;
    if (!rows || !(rows -= !whole(after(rows)))) continue;
    const Tokens held(tokens_.row(after(1)), rows * size);
    const Tokens wanted = blocks.subspan(path.size() * size, held.size());
    if (!same_tokens(held, wanted)) rows = common_length(held, wanted) / size;
    for (size_t row = 1; row <= rows; ++row) path.push_back(after(row));
    node = path.back();
  }
}

std::array<NodeId, 2> PrefixTree::neighbours(NodeId parent, Tokens tokens) const {
  const Node& node = nodes_[parent];
  if (node.children() == 0) return {};
  if (node.children() == 1) {
    if (ByTokens{this}(sibling(node.child), tokens)) return {node.child, kNoNode};
    return {kNoNode, node.child};
  }
  const Siblings& siblings = forks_.at(parent);
  auto after = siblings.lower_bound(tokens);
  return {after == siblings.begin() ? kNoNode : std::prev(after)->id,
          after == siblings.end() ? kNoNode : after->id};
}

NodeId PrefixTree::add(NodeId parent, Tokens tokens) {
  const NodeId id = ids_.take();
  cover(id);
  nodes_[id] = {.parent = parent,
                .root = nodes_[parent].root,
                .depth = nodes_[parent].depth + 1,
                .length = static_cast<uint16_t>(tokens.size())};
  std::fill_n(pages_.row(id), groups_, kNoPage);
  std::memcpy(tokens_.row(id), tokens.data(), tokens.size_bytes());
  marks.retain(tokens);
  const NodeId other = std::exchange(nodes_[parent].child, id);
  if (other == kNoNode) return id;
  nodes_[parent].child = Node::kFork;
  Siblings& siblings = forks_.try_emplace(parent, ByTokens{this}).first->second;
  if (other != Node::kFork) siblings.insert(sibling(other));
  siblings.insert(sibling(id));
  return id;
}

void PrefixTree::add_run(NodeId leaf, Tokens tokens, std::span<NodeId> added) {
  ids_.take(added);
  cover(id_end());
  marks.retain(tokens);
  nodes_[leaf].child = added.front();
  const NodeId root = nodes_[leaf].root;
  const auto length = static_cast<uint16_t>(block_tokens_);
  uint32_t depth = nodes_[leaf].depth;
  size_t copied = 0;
  for (size_t at = 0; at < added.size(); ++at) {
    const NodeId id = added[at], child = at + 1 < added.size() ? added[at + 1] : kNoNode;
    nodes_[id] = {std::exchange(leaf, id), root, child, 0, ++depth, length};
    if (child == NodeId{static_cast<uint32_t>(id) + 1}) continue;
    // Most ids follow one another, and so do their rows.
    const size_t rows = at + 1 - copied;
    std::memcpy(tokens_.row(added[copied]), &tokens[copied * length],
                rows * length * sizeof(Token));
    std::fill_n(pages_.row(added[copied]), rows * groups_, kNoPage);
    copied = at + 1;
  }
}

void PrefixTree::remove(NodeId leaf) {
  const NodeId parent = nodes_[leaf].parent;
  if (parent == kNoNode) {
    cleared_roots_ -= cleared(leaf);
    auto named = roots_.find(scopes_.extract(leaf).mapped().name);
    if (named != roots_.end() && named->second == leaf) roots_.erase(named);
  } else if (nodes_[parent].child == leaf) {
    nodes_[parent].child = kNoNode;
  } else {
    auto fork = forks_.find(parent);
    fork->second.erase(sibling(leaf));
    if (fork->second.size() == 1) {
      nodes_[parent].child = fork->second.begin()->id;
      forks_.erase(fork);
    }
  }
  marks.release(tokens(leaf));
  nodes_[leaf].root = kNoNode;
  ids_.give_back(leaf);
}

void PrefixTree::remove_run(std::span<const NodeId> run) {
  const auto below = run.first(run.size() - 1);
  for (NodeId id : below) {
    marks.release(tokens(id));
    nodes_[id].root = kNoNode;
  }
  ids_.give_back(below);
  remove(run.back());
}

std::vector<NodeId> PrefixTree::subtree(NodeId top) const {
  std::vector<NodeId> found, branches{top};
  while (!branches.empty()) {
    NodeId id = branches.back();
    branches.pop_back();
    for (; id != kNoNode && id != Node::kFork; id = nodes_[id].child) found.push_back(id);
    if (id == kNoNode) continue;
    for (Sibling child : forks_.at(found.back()) | std::views::reverse)
      branches.push_back(child.id);
  }
  return found;
}

std::vector<NodeId> PrefixTree::nodes() const {
  std::vector<NodeId> found;
  for (const auto& [scope, root] : roots_) {
    if (!cleared(root)) std::ranges::copy(subtree(root), std::back_inserter(found));
  }
  return found;
}

void PrefixTree::compute_keys(NodeId id) const {
  auto compute = [this](NodeId node) {
    const NodeId parent = nodes_[node].parent;
    set_key(node, parent == kNoNode ? sha256(scope(node).data(), scope(node).size())
                                    : marks.extend(keys_[parent], tokens(node)));
  };
  std::vector<NodeId> above;
  for (NodeId node = id; (node = nodes_[node].parent) != kNoNode && !nodes_[node].keyed;)
    above.push_back(node);
  std::for_each(above.rbegin(), above.rend(), compute);
  compute(id);
}

}  // namespace kvflow
