// An encoder's KV is cached on a chain of its own, with a node for each block and no real tokens.
// The request's scope holds the encoder's input, so equal inputs alone meet there.
#pragma once

#include "pages/directory.h"

namespace kvflow {

class EncoderChain {
 public:
  EncoderChain(const Layout& layout, const Sequence& sequence)
      : blocks(layout.blocks_for(sequence.encoder.length)),
        tokens(layout.block_tokens),
        scope(digest_of(sequence.scope)) {}

  // The nodes that are in the tree, from the first block on.
  std::vector<NodeId> path(const PrefixTree& tree) const {
    std::vector<NodeId> nodes;
    NodeId node = tree.find_root(scope);
    while (node != kNoNode && (node = tree.find(node, tokens)) != kNoNode) nodes.push_back(node);
    return nodes;
  }

  const int blocks;
  const std::vector<Token> tokens;  // Of every block: zeros.
  const std::string scope;          // Shorter than any request's.

 private:
  static std::string digest_of(const std::string& scope) {
    Key digest = sha256(scope.data(), scope.size());
    return {digest.begin(), digest.end()};
  }
};

}  // namespace kvflow
