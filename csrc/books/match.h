// The longest prefix from which every group can resume.
#pragma once

#include "pages/directory.h"

namespace kvflow {

struct Hit {
  int tokens = 0;
  std::vector<NodeId> path;  // The whole blocks that are in the tree; it may run past the hit.
  NodeId partial{};          // The source of a last block that matches in part.
  bool encoded = false;  // The encoder's KV is to be had whole. If it is not, no token is reused.
  std::vector<NodeId> encoder;  // The nodes of it that are in the tree.
};

// A hit of no tokens, with the encoder's KV if memory has it, or with `stores` also the stores.
Hit match_encoder(const PageDirectory& pages, const Sequence& sequence, bool stores);

// With `copies` off, the hit needs no page in memory to be copied.
Hit match(const PageDirectory& pages, const Sequence& sequence, int limit, bool copies = true);

}  // namespace kvflow
