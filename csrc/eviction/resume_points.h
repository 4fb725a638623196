// Says which pages a later request is likely to resume from, and which are spare.
//
// A window's page or a snapshot serves only hits that end at it or just after. Those come at a
// request's end, near its prompt's end, and where prompts have been seen to part.
#pragma once

#include "eviction/ranking.h"

namespace kvflow {

struct ResumePoints {
  void arrived(const Sequence& sequence);
  void went_stale(const Sequence& sequence, int group, BlockRange blocks);
  void snapshot_taken(const Sequence& sequence, PageId id);
  // Returns the pages to resume from that the request does not hold, tail first.
  std::vector<PageId> leaving(const Sequence& sequence);
  // Its conversation has ended: all that it shares with no other is spare.
  void ended(const Sequence& sequence);

  const Layout& layout;
  PageDirectory& pages;
  Ranking& ranking;

 private:
  int margin(int tokens) const;
  Descent descent(const Sequence& sequence, NodeId end);
  // The blocks that a group needs to resume near the prompt's end, and at its fork.
  std::array<BlockRange, 2> needed(const Sequence& sequence, int group) const;
  void give_up(PageId id);
};

}  // namespace kvflow
