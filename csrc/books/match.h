// The longest prefix from which every group can resume.
#pragma once

#include "pages/directory.h"

namespace kvflow {

struct Hit {
  int tokens = 0;
  std::vector<NodeId> path;  // The whole blocks that are in the tree; it may run past the hit.
  NodeId partial{};          // The source of a last block that matches in part.
};

// With `copies` off, the hit needs no page in memory to be copied.
Hit match(const PageDirectory& pages, const Sequence& sequence, int limit, bool copies = true);

}  // namespace kvflow
