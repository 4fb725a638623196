// The prefix index: one node per block. It knows tokens, and nothing of where pages live.
#pragma once

#include <set>
#include <string>
#include <unordered_map>

#include "index/media.h"
#include "index/table.h"

namespace kvflow {

struct Node {
  NodeId parent;
  NodeId root;        // None on a free record.
  NodeId only_child;  // Set while there is exactly one, so that following a run needs no search.
  uint32_t children;
  uint32_t sequences;  // How many have this node as their tip.
  uint32_t depth;      // Blocks from the root, this one included.
  uint16_t length;     // Tokens; fewer than a block only in a leaf.
  uint8_t priority;
  bool encoded = false;  // It has pages of the encoder's groups, and of no others.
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
    __builtin_prefetch(pages_.row(id), 1);
    __builtin_prefetch(tokens_.row(id), 1);
  }
  bool whole(NodeId id) const { return nodes_[id].length == block_tokens_; }

  // A scope is the model's identity, the salt and the adapter. Each has a root of its own.
  NodeId find_root(const std::string& scope) const;
  NodeId open_root(const std::string& scope);
  const std::string& scope(NodeId id) const { return scopes_.at(nodes_[id].root); }

  NodeId find(NodeId parent, Tokens tokens) const {
    const Node& node = nodes_[parent];
    if (node.children > 1) return find_among_siblings(parent, tokens);
    return node.children && std::ranges::equal(this->tokens(node.only_child), tokens)
               ? node.only_child
               : kNoNode;
  }
  // The children that sort just before `tokens` and from it on: one shares most with it.
  std::array<NodeId, 2> neighbours(NodeId parent, Tokens tokens) const;
  // With the block's `key`, if that is known, it is not hashed again.
  NodeId add(NodeId parent, Tokens tokens, const Key* key = nullptr);
  void remove(NodeId leaf);
  // `top` and all below it, parents first.
  std::vector<NodeId> subtree(NodeId top) const;
  // Every node, parents first.
  std::vector<NodeId> nodes() const;
  size_t size() const { return ids_.live(); }
  // The most pages that it has ever had room for.
  size_t page_bound() const { return size_t{ids_.end()} * groups_; }

  // From here on every node has a key. Until then no hash is computed.
  void start_keys();
  bool keyed() const { return keyed_; }
  const Key& key(NodeId id) const { return keys_[id]; }

  MediaMarks marks;

 private:
  // Children of a fork are ordered by their tokens, which no input can make collide.
  struct ByTokens {
    using is_transparent = void;
    const PrefixTree* tree;
    Tokens of(NodeId id) const { return tree->tokens(id); }
    Tokens of(Tokens tokens) const { return tokens; }
    bool operator()(auto a, auto b) const {
      return std::ranges::lexicographical_compare(of(a), of(b));
    }
  };
  using Siblings = std::set<NodeId, ByTokens>;

  NodeId find_among_siblings(NodeId parent, Tokens tokens) const;
  NodeId new_node();
  void set_key(NodeId id, const Key* known = nullptr);

  int block_tokens_, groups_;
  bool keyed_ = false;
  IdSource<NodeId> ids_;
  Table<NodeId, Node> nodes_;
  Table<NodeId, Token> tokens_;
  Table<NodeId, PageId> pages_;
  Table<NodeId, Key> keys_;
  std::unordered_map<NodeId, Siblings> forks_;
  std::map<std::string, NodeId> roots_;
  std::unordered_map<NodeId, std::string> scopes_;
};

inline int common_length(Tokens a, Tokens b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

}  // namespace kvflow
