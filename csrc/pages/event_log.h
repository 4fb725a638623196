// What subscribers are told about whole blocks that enter and leave a tier.
#pragma once

#include <utility>

#include "index/prefix_tree.h"
#include "pages/page.h"

namespace kvflow {

struct BlockEvent {
  bool stored;
  Tier tier;
  int group;
  uint64_t hash, parent_hash;  // The parent's is 0 for a first block.
  std::vector<Token> tokens;
  std::string scope;
};

class EventLog {
 public:
  EventLog(PrefixTree& tree, PageRecords& pages) : tree_(tree), pages_(pages) {}

  // Subscribers are taken to know what is cached at the start.
  void set_active(bool active);
  bool active() const { return active_; }
  // A published page may have entered or left a tier.
  void update(PageId id) {
    if (active_) announce(id, tiers_of(pages_[id]));
  }
  // It is about to leave the tree.
  void withdraw(PageId id) {
    if (pages_[id].announced) announce(id, 0);
  }
  bool empty() const { return events_.empty(); }
  std::vector<BlockEvent> take() { return std::exchange(events_, {}); }
  // Parents first.
  std::vector<BlockEvent> all_blocks() const;

 private:
  uint8_t tiers_of(const Page& page) const;
  void announce(PageId id, uint8_t tiers);
  BlockEvent describe(PageId id, Tier tier, bool stored) const;

  PrefixTree& tree_;
  PageRecords& pages_;
  std::vector<BlockEvent> events_;
  bool active_ = false;
};

}  // namespace kvflow
