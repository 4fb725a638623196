// What subscribers are told about whole blocks that enter and leave a tier.
#pragma once

#include "index/prefix_tree.h"
#include "pages/page.h"

namespace kvflow {

// Blocks that have left a tier, or consecutive blocks that have entered it.
struct BlockRun {
  bool stored;
  Tier tier;
  int group;
  std::vector<uint64_t> hashes{};
  // These are only of blocks that have entered.
  uint64_t parent_hash = 0;  // 0 for a first block.
  std::vector<Token> tokens{};
  std::string scope{};
  // The start and label of each media item in it, counted from its first token.
  std::vector<std::pair<int64_t, std::string>> media{};
};

// Gathers blocks into runs. Order matters only within one tier and group.
class RunList {
 public:
  explicit RunList(const PrefixTree& tree) : tree_(tree) {}

  void add(NodeId node, int group, Tier tier, bool stored);
  bool empty() const { return runs_.empty(); }
  // Of the blocks that entered together, parents come first.
  // For a snapshot, `across_tiers` makes that so for a parent in another tier too.
  std::vector<BlockRun> take(bool across_tiers = false);

 private:
  struct Open : BlockRun {
    size_t stretch;  // Shared by the runs of a tier and group until some of its blocks leave.
    uint32_t depth = 0;
    bool tail_first = false;  // As the host is written.
    NodeId unread = kNoNode;  // The nearest block above it whose media it does not have.
  };

  void add_media(Open& run, NodeId node);
  void read_media_above(Open& run, NodeId node);

  const PrefixTree& tree_;
  std::vector<Open> runs_;
  std::vector<size_t> latest_;  // By group and then tier: one past its latest run's index.
};

class EventLog {
 public:
  EventLog(const PrefixTree& tree, PageRecords& pages) : tree_(tree), pages_(pages) {}

  // Subscribers are taken to know what is cached at the start.
  void set_active(bool active) { active_ = active, take(); }
  // A published page may have entered or left a tier.
  void update(PageId id) {
    const Page& page = pages_[id];
    if (page.node != kNoNode)
      announce(id, page.readable_on_device() << kDevice | page.on_host() << kHost);
  }
  // It is about to leave the tree.
  void withdraw(PageId id) { announce(id, 0); }
  bool empty() const { return log_.empty(); }
  std::vector<BlockRun> take() { return log_.take(); }
  std::vector<BlockRun> all_blocks() const;

 private:
  void announce(PageId id, uint8_t tiers) {
    Page& page = pages_[id];
    if (active_ && tiers != page.announced) note(log_, page, tiers ^ page.announced, tiers);
    page.announced = tiers;
  }
  void note(RunList& list, const Page& page, uint8_t changed, uint8_t tiers) const;

  const PrefixTree& tree_;
  PageRecords& pages_;
  RunList log_{tree_};
  bool active_ = false;
};

}  // namespace kvflow
