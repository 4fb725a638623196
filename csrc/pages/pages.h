// Every page in memory: who holds it, where its copies are, and when it goes.
#pragma once

#include <deque>
#include <memory>
#include <unordered_map>

#include "eviction/adaptive.h"
#include "index/prefix_tree.h"
#include "pages/ledger.h"

namespace kvflow {

struct Settings {
  int block_tokens;
  int extra_tokens;
  std::vector<Group> groups;
  Geometry device, host;
  int64_t write_ahead_bytes;
  bool stores;  // Whether there is a disk or remote tier.
  std::string eviction;
};

// The first three are the numbers of kvflow.devices.device.Route.
enum class Job {
  kDeviceToDevice,
  kDeviceToHost,
  kHostToDevice,
  kStoreFromDevice,
  kStoreFromHost,
  kFence
};

// Work that holds pages until `Pages::finish`.
struct Transfer {
  Job job;
  std::vector<std::pair<PageId, PageId>> pages;  // Source and destination; the same in a move.
};

struct BlockEvent {
  bool stored;
  Tier tier;
  int group;
  uint64_t hash, parent_hash;  // The parent's is 0 for a first block.
  std::vector<Token> tokens;
  std::string scope;
};

// Why a page leaves the tree.
enum class Removal {
  kEvicted,   // For its room, or with a page that went for its room.
  kUnusable,  // No hit could use it.
  kObsolete,  // Cleared, or replaced by a page that serves the same hits.
};

struct Counters {
  int64_t evictions = 0;
  double eviction_age = 0;
  int64_t copied_in = 0;  // Pages that came from the other tier.
};

class Pages {
 public:
  explicit Pages(const Settings& settings);

  const Page& operator[](PageId id) const { return pages_[id]; }
  const Pool& pool(Tier tier) const { return pools_[tier]; }
  bool has_host() const { return pools_[kHost].bound() > 0; }
  int64_t offset(PageId id, Tier tier) const {
    return pools_[tier].offset(pages_[id].group, pages_[id].slot[tier]);
  }
  int64_t bytes(PageId id) const { return groups[pages_[id].group].page_bytes; }

  // pages.cpp: references and publication.
  void pin(PageId id);
  // Until `fence` ends, a forward pass may still use the page.
  void unpin(PageId id, Ticket fence = kNoTicket);
  void hold(PageId id);
  void unhold(PageId id);
  void touch(PageId id);
  void set_written(PageId id, bool written);
  void set_priority(NodeId node, uint8_t priority);
  // Whether a new request may be given this published page.
  bool usable(PageId id) const {
    return id != kNoPage && !(pages_[id].on_device() &&
                              pools_[kDevice].retiring(pages_[id].group, pages_[id].slot[kDevice]));
  }
  bool may_pin(PageId id) const;
  // Replaces the node's page, if it has one.
  void publish(PageId id, NodeId node, Ticket written_by);
  void withdraw(PageId id, Removal why = Removal::kUnusable);
  void remove_leaf(NodeId node, Removal why);
  // Removes `node` and its ancestors for as long as they are leaves that no hit could end in.
  void trim(NodeId node, Removal why = Removal::kUnusable);
  void clear();
  void start_events();
  void stop_events();
  std::vector<BlockEvent> all_blocks() const;

  // room.cpp: allocation and eviction.
  // A pinned private page, or none until transfers end. `wanted_bytes` is all the caller still
  // needs.
  PageId allocate(int group, int64_t wanted_bytes, bool promised = true);
  // Gives the device slot of `blank` to `id`, which is pinned and has none.
  void move_slot(PageId blank, PageId id);
  void drop_device_copy(PageId id);
  bool write_to_host(PageId id);
  bool host_could_hold(std::span<const int64_t> pages) const;
  // Pages that find no host slot go unwritten; if `patient`, only once no host copy is running.
  void write_dirty(bool patient = true);
  void write_ahead();
  void set_limit(Tier tier, int slabs);
  bool vacate(Tier tier);

  // transfers.cpp
  Ticket copy(PageId source, PageId destination);
  Ticket open_fence();
  void mark_busy(PageId id, Tier tier, int change);
  void void_write(PageId id) { pages_[id].write_void = pages_[id].writing; }
  std::vector<Ticket> take_started();
  Ticket take_unstored(int64_t max_bytes);
  void queue_all_for_stores();
  void set_shedding(bool shedding);
  void finish(Ticket ticket, bool succeeded);
  const Transfer& transfer(Ticket ticket) const { return transfers_.at(ticket); }
  bool running(Ticket ticket) const { return ticket != kNoTicket && transfers_.contains(ticket); }
  bool has_started() const { return !started_.empty(); }
  bool has_unstored() const { return !unstored_.empty(); }
  bool quiet() const { return transfers_.empty() && unstored_.empty(); }

  // audit.cpp. The arguments are the references that sequences hold, by page id.
  void audit(const std::vector<uint32_t>& users, const std::vector<uint32_t>& holders) const;
  uint32_t id_end() const { return ids_.end(); }
  int64_t in_use(Tier tier, int group) const { return in_use_[tier][group]; }

  const std::vector<Group> groups;
  PrefixTree tree;

 private:
  PageTable pages_;
  Pool pools_[kTiers];

 public:
  Ledger ledger;
  std::unique_ptr<Adaptive> adaptive;  // None under LRU.
  float now = 0;
  uint32_t tick = 0;
  uint64_t failures = 0;
  int64_t skipped_writes = 0;
  std::vector<BlockEvent> events;
  std::vector<Counters> counters[kTiers];

 private:
  // Brings the page's queues, slots and announcements in line with its fields.
  void refile(PageId id);
  Place device_place(const Page& page) const;
  static bool used(const Page& page, Tier tier);
  // The usual page, for which `refile` would have only its place on the device to settle.
  bool only_cached_on_device(const Page& page) const {
    return page.node != kNoNode && page.on_device() && page.slot[kHost] == kNoSlot && !announcing_;
  }
  void move(PageId id, Tier tier, Place place) {
    if (pages_[id].place[tier] != place) change_place(id, tier, place);
  }
  void change_place(PageId id, Tier tier, Place place);
  void count_use(const Page& page, int change);
  void free_slot(PageId id, Tier tier);
  void detach(PageId id, Removal why);
  void count_eviction(const Page& page, Tier tier);
  void announce(PageId id, uint8_t tiers);
  BlockEvent describe(PageId id, Tier tier, bool stored) const;
  void queue_for_stores(PageId id);
  void unqueue_for_stores(PageId id, NodeId node);
  bool awaits_store(const Page& page) const;

  void demote(PageId id);
  void evict(PageId id, Tier tier);
  bool make_room(int group, int64_t wanted_bytes, int64_t& foreign_bytes);
  bool make_room_in_claimed(int group, int64_t wanted_bytes);
  bool empty_slab(int slab);
  Ticket enqueue(Job job, PageId source, PageId destination);
  Ticket new_transfer(Job job);

  const bool stores_;
  const int64_t write_ahead_bytes_;
  IdSource<PageId> ids_;
  std::unique_ptr<EvictionOrder> orders_[kTiers];
  Queue<PageId> dirty_, waiting_, clean_;
  int64_t unready_bytes_ = 0, clean_bytes_ = 0, storing_bytes_ = 0;
  int64_t host_transfers_ = 0;
  std::vector<int64_t> held_, in_use_[kTiers];  // By group.
  std::vector<int> claimed_cursor_;
  std::unordered_map<Ticket, Transfer> transfers_;
  std::vector<Ticket> started_;
  Ticket open_[3] = {};  // By route: the batch that further copies join.
  uint32_t last_ticket_ = 0;
  std::deque<PageId> unstored_;
  bool shedding_ = false, announcing_ = false;
};

}  // namespace kvflow
