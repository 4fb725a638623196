// The prefix index: one node per block. It knows tokens, and nothing of where pages live.
#pragma once

#include <set>
#include <string>
#include <unordered_map>

#include "index/media.h"
#include "index/table.h"

namespace kvflow {

inline bool same_tokens(Tokens a, Tokens b) {
  return a.size() == b.size() && !std::memcmp(a.data(), b.data(), a.size_bytes());
}

struct Node {
  static constexpr NodeId kFork{UINT32_MAX};

  NodeId parent;
  NodeId root;             // None on a free record.
  NodeId child{};          // Its only one, so that following a run needs no search; or kFork.
  uint32_t sequences = 0;  // How many have this node as their tip.
  uint32_t depth = 0;      // Blocks from the root, this one included.
  uint16_t length = 0;     // Tokens; fewer than a block only in a leaf.
  uint8_t priority = 0;
  bool encoded : 1 = false;  // It has pages of the encoder's groups, and of no others.
  mutable bool keyed : 1 = false;

  // 2 stands for any more.
  int children() const { return (child != kNoNode) + (child == kFork); }
};

class PrefixTree {
 public:
  PrefixTree(int block_tokens, int groups);
  void prepare(size_t nodes);

  Node& operator[](NodeId id) { return nodes_[id]; }
  const Node& operator[](NodeId id) const { return nodes_[id]; }
  Tokens tokens(NodeId id) const { return {tokens_.row(id), nodes_[id].length}; }
  PageId& page(NodeId id, int group) { return pages_.row(id)[group]; }
  PageId page(NodeId id, int group) const { return pages_.row(id)[group]; }
  std::span<const PageId> pages(NodeId id) const { return {pages_.row(id), size_t(groups_)}; }
  void prefetch(NodeId id) const {
    __builtin_prefetch(nodes_.row(id), 1);
    __builtin_prefetch(tokens_.row(id), 1);
  }
  bool whole(NodeId id) const { return nodes_[id].length == block_tokens_; }

  // A scope is the model's identity, the salt and the adapter. Each has a root of its own.
  NodeId find_root(const std::string& scope) const;
  NodeId open_root(const std::string& scope);
  const std::string& scope(NodeId id) const { return scopes_.at(nodes_[id].root).name; }

  NodeId find(NodeId parent, Tokens tokens) const {
    const NodeId child = nodes_[parent].child;
    if (child == Node::kFork) return find_among_siblings(parent, tokens);
    return child != kNoNode && same_tokens(this->tokens(child), tokens) ? child : kNoNode;
  }
  // Fills `path` with the nodes of as many of these whole blocks as lie below `node`.
  void follow(NodeId node, Tokens blocks, std::vector<NodeId>& path) const;
  // The children that sort just before `tokens` and from it on: one shares most with it.
  std::array<NodeId, 2> neighbours(NodeId parent, Tokens tokens) const;
  NodeId add(NodeId parent, Tokens tokens);
  // Adds whole blocks below a leaf, each under the last. Their ids are put in `added`.
  void add_run(NodeId leaf, Tokens tokens, std::span<NodeId> added);
  void remove(NodeId leaf);
  // A leaf and then its ancestors, none of which has another child.
  void remove_run(std::span<const NodeId> run);
  // `top` and all below it. Each is followed by its own descendants.
  std::vector<NodeId> subtree(NodeId top) const;
  // Every node that can be found, in the same order.
  std::vector<NodeId> nodes() const;
  NodeId id_end() const { return NodeId{ids_.end()}; }
  size_t size() const { return ids_.live(); }
  // The most pages that it has ever had room for.
  size_t page_bound() const { return size_t{ids_.end()} * groups_; }

  // From here on no node that exists now can be found. Each stays until it is removed.
  void clear() { ++clears_, cleared_roots_ = scopes_.size(); }
  bool has_cleared() const { return cleared_roots_; }
  bool cleared(NodeId id) const {
    return cleared_roots_ && scopes_.at(nodes_[id].root).clears != clears_;
  }

  // Nothing is hashed until its key is asked for.
  Key key(NodeId id) const {
    if (!nodes_[id].keyed) compute_keys(id);
    return keys_[id];
  }
  void set_key(NodeId id, const Key& key) const {
    keys_.cover(id);
    keys_[id] = key, nodes_[id].keyed = true;
  }

  MediaMarks marks;

 private:
  // Children of a fork are ordered by their tokens, which no input can make collide.
  struct Sibling {
    NodeId id;
    Token first;  // It settles most comparisons.
  };
  struct ByTokens {
    using is_transparent = void;
    const PrefixTree* tree;
    Tokens of(Sibling sibling) const { return tree->tokens(sibling.id); }
    Tokens of(Tokens tokens) const { return tokens; }
    static int64_t first(Sibling sibling) { return sibling.first; }
    static int64_t first(Tokens tokens) { return tokens.empty() ? INT64_MIN : tokens[0]; }
    bool operator()(auto a, auto b) const {
      if (first(a) != first(b)) return first(a) < first(b);
      return std::ranges::lexicographical_compare(of(a), of(b));
    }
  };
  using Siblings = std::set<Sibling, ByTokens>;
  struct Scope {
    std::string name;
    uint64_t clears;  // Those before its root was made.
  };

  NodeId find_among_siblings(NodeId parent, Tokens tokens) const;
  Sibling sibling(NodeId id) const { return {id, *tokens_.row(id)}; }
  void cover(NodeId id);
  void compute_keys(NodeId id) const;

  int block_tokens_, groups_;
  IdSource<NodeId> ids_;
  Table<NodeId, Node> nodes_;
  Table<NodeId, Token> tokens_;
  Table<NodeId, PageId> pages_;
  mutable Table<NodeId, Key> keys_;
  std::unordered_map<NodeId, Siblings> forks_;
  std::map<std::string, NodeId> roots_;
  std::unordered_map<NodeId, Scope> scopes_;
  uint64_t clears_ = 0;
  size_t cleared_roots_ = 0;
};

inline int common_length(Tokens a, Tokens b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

}  // namespace kvflow
