// Finds a page that evicting another would cut off.
#pragma once

#include "pages/directory.h"

namespace kvflow {

// The same group's page in the first or the last child of `id`'s node, if it is ranked in `tier`.
inline PageId ranked_below(const PageDirectory& pages, PageId id, Tier tier) {
  const Page& page = pages[id];
  if (page.node == kNoNode || !pages.tree[page.node].children() ||
      !pages.layout.groups[page.group].charged_once())
    return kNoPage;
  static constexpr Token kLast[] = {INT32_MAX};
  for (Tokens bound : {Tokens(), Tokens(kLast)}) {
    for (NodeId child : pages.tree.neighbours(page.node, bound)) {
      PageId below = child == kNoNode ? kNoPage : pages.tree.page(child, page.group);
      if (pages[below].stage[tier] == Stage::kRanked) return below;
    }
  }
  return kNoPage;
}

}  // namespace kvflow
