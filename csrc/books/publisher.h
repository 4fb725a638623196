// Putting a request's complete pages where others can find them.
#pragma once

#include "books/sequences.h"

namespace kvflow {

struct Publisher {
  void publish_blocks(Sequence& sequence, int max_blocks = INT32_MAX);
  void publish_encoder(Sequence& sequence);
  void publish_tail(Sequence& sequence);
  void take_snapshot(Sequence& sequence);
  // Where a chunk should end for a snapshot to pay, or 0.
  int snapshot_position(const Sequence& sequence) const;

  const Layout& layout;
  PageDirectory& pages;
  Transfers& transfers;
  Allocator& allocator;
  Sequences& sequences;
  std::vector<NodeId> added{};  // Scratch.

 private:
  NodeId find_or_add(NodeId parent, Tokens tokens);
  NodeId publish_run(const Sequence& sequence, NodeId leaf, BlockRange blocks);
  // Publishes the sequence's page, or else gives it the node's own, and then returns true.
  bool share(Sequence& sequence, int group, int index, NodeId node);
};

}  // namespace kvflow
