// Every page in memory: who holds it, where its copies are, and how near it is to eviction.
#pragma once

#include "pages/event_log.h"
#include "pages/eviction_policy.h"
#include "pages/ledger.h"
#include "pages/reuse_log.h"
#include "pages/write_queue.h"

namespace kvflow {

// Why a page leaves the tree.
enum class Removal {
  kEvicted,   // For its room, or with a page that went for its room.
  kUnusable,  // No hit could use it.
  kObsolete,  // Cleared, or replaced by a page that serves the same hits.
};

// Of one group in one tier.
struct Counters {
  int64_t in_use = 0;
  int64_t spares = 0;   // They are in the pool and in use, and hold nothing.
  int64_t leaving = 0;  // Given up by the policy.
  int64_t evictions = 0;
  double eviction_age = 0;
  int64_t copied_in = 0;  // Pages that came from the other tier.
};

// The device pages that the policy has given up, by stage.
struct Leaving {
  Queue<PageId> dirty, waiting, clean;
  int64_t unready_bytes = 0, clean_bytes = 0;
};

// By tier and then page: the users and the transfers that an audit has found.
using Recount = std::array<std::vector<Copy>, kTiers>;

class PageDirectory {
 public:
  PageDirectory(const Layout& layout, const Geometry& device, const Geometry& host, bool stores,
                bool zeroing);

  // Whoever changes a page's fields calls `refile`, or one of the calls that end in it.
  Page& operator[](PageId id) { return records_[id]; }
  const Page& operator[](PageId id) const { return records_[id]; }
  Copy in(PageId id, Tier tier) const { return records_.in(id, tier); }
  TierLinks links(Tier tier) { return {records_, tier}; }
  bool has_host() const { return pools[kHost].bound() > 0; }
  int64_t bytes(PageId id) const { return layout.groups[records_[id].group].page_bytes; }
  const Leaving& leaving(int partition) const { return leaving_[partition]; }
  int64_t pinned_on_host(int group) const { return pinned_on_host_[group]; }

  // References.
  void pin(PageId id);
  void unpin(PageId id);
  // The same, for many. `table` is one group's, may have gaps, and names only pages on the device.
  // Returns how many it names.
  int pin(std::span<const PageId> table);
  // `ids` are tail first, and are overwritten.
  void unpin(std::span<PageId> ids);
  void pin_on_host(PageId id, int change);
  void mark_busy(PageId id, Tier tier, int change);
  void touch(PageId id);
  void set_written(PageId id, bool written);
  void set_priority(NodeId node, uint8_t priority);
  // Whether a new request may be given this published page.
  bool usable(PageId id) const {
    if (!pools[kDevice].shrinking()) return id != kNoPage;
    const Page& page = records_[id];
    return id != kNoPage && !(page.on_device() && pools[kDevice].retiring(page.group, page.slot));
  }
  bool may_pin(PageId id) const;

  // Slots. A page is made, private and pinned, in a slot just taken from the device's pool.
  PageId create(int group, Taken taken);
  // Makes them in the group's free slots, while there are any that are not foreign.
  size_t create_in_free_slots(int group, std::span<PageId> ids);
  void give_host_slot(PageId id, Slot slot);
  // Gives the device slot of `blank` to `id`, which is pinned and has none.
  void move_slot(PageId blank, PageId id);
  void free_slot(PageId id, Tier tier);
  // Starts a ranked page on its way off the device.
  void demote(PageId id);
  void evict(PageId id, Tier tier);
  // With no tier below the device: evicts the policy's victim, and up to `most` pages in all.
  void evict_run(PageId victim, size_t most);
  // Brings the page's queues, slots and announcements in line with its fields.
  void refile(PageId id);
  void refile_leaving();

  // The tree. Publishing replaces the node's page, if it has one.
  void publish(PageId id, NodeId node, Ticket written_by);
  // The same, for a node that has none.
  void attach(PageId id, NodeId node, Ticket written_by) {
    Page& page = records_[id];
    tree.page(node, page.group) = id;
    page.node = node, page.pending = written_by, page.used_at = now;
    if (write_queue.enabled) write_queue.push(id);
    events.update(id);
  }
  void withdraw(PageId id, Removal why = Removal::kUnusable);
  void remove_leaf(NodeId node, Removal why);
  bool complete(NodeId node) const;
  // Removes `node` and its ancestors for as long as they are leaves that no hit could end in.
  void trim(NodeId node, Removal why = Removal::kUnusable);
  // Puts every page out of reach at once. `sweep` then frees them, and eviction may be quicker.
  void clear();
  // Removes up to `most` cleared nodes. Returns whether none is left.
  bool sweep(int64_t most);

  // The stores.
  void queue_all_for_stores();
  // Takes from the reuse log, and returns whether any is left there.
  bool queue_used_for_stores(int64_t most_pages);
  void unqueue_for_stores(PageId id, NodeId node);
  void set_shedding(bool shedding);

  // `expected` has each page's references, recounted from the requests and the transfers.
  void audit(const Recount& expected) const;
  uint32_t id_end() const { return ids_.end(); }

  const Layout& layout;
  PrefixTree tree;
  Pool pools[kTiers];
  Ledger ledger;
  EventLog events{tree, records_};
  WriteQueue write_queue;
  ReuseLog reuse_log;
  std::unique_ptr<EvictionPolicy> policy;
  std::vector<Counters> counters[kTiers];  // By group.
  float now = 0;
  bool has_priorities = false;  // Whether any node has ever had one.
  size_t prepared_pages;        // Those whose records have their memory from the start.

 private:
  int queue_for_stores(NodeId node);
  Stage device_stage(const Page& page) const;
  // The usual page, for which `refile` would have only its stage on the device to settle.
  bool only_cached_on_device(const Page& page) const {
    return page.node != kNoNode && page.on_device() && !page.hosted;
  }
  void move(PageId id, Tier tier, Stage stage) {
    if (records_[id].stage[tier] == stage) return;
    const Stage before = std::exchange(records_[id].stage[tier], stage);
    if (before == Stage::kRanked) policy->erase(id, tier);
    if (std::max(before, stage) > Stage::kRanked) requeue_leaving(id, before, stage);
    if (stage == Stage::kRanked) policy->insert(id, tier);
  }
  [[gnu::noinline]] void requeue_leaving(PageId id, Stage before, Stage after);
  void count_use(PageId id, Tier tier, int change);
  void count_eviction(const Page& page, Tier tier);
  void detach(PageId id, Removal why);

  PageRecords records_;
  IdSource<PageId> ids_;
  std::vector<Leaving> leaving_;  // By partition.
  std::vector<int64_t> pinned_on_host_;
  NodeId swept_{}, climbing_{};  // How far `sweep` has looked, and the branch that it is on.
  // Scratch.
  std::vector<PageId> run_;
  std::vector<NodeId> run_nodes_;
};

}  // namespace kvflow
