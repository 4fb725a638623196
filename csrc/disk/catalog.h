// Which page is where, what is evicted next, and which index blocks are out of date. No I/O and no
// locking. A page lies in one run of blocks where possible and otherwise in several, so any free
// space serves any page size.
#pragma once

#include <array>
#include <deque>
#include <set>
#include <unordered_map>
#include <vector>

#include "disk/format.h"
#include "disk/space.h"

namespace kvflow::disk {

// The highest rank that a page used at this moment can have.
uint64_t rank_of_now();

struct Fragment {
  uint64_t start;
  uint32_t blocks;
  uint32_t slot;
};
using Fragments = std::vector<Fragment>;

struct Page {
  Key key{};
  uint64_t owner = 0;
  uint64_t rank = 0;
  uint64_t serial = 0;  // differs for every placement
  uint64_t size = 0;
  uint32_t crc = 0;
  uint32_t epoch = 0;
  bool complete = false;  // until then, only its writer may remove it
  bool pinned = false;    // never evicted, and never in the index file
  bool discarded = false;
  Fragments fragments;

  bool evictable() const { return complete && !pinned; }
};

class Catalog {
 public:
  static constexpr size_t kShards = 1024;  // so that no rehash or sweep holds the lock for long

  // Loading: `restore` each record, then call `finish_restoring`. Contradictions are dropped.
  void expect(uint64_t pages);
  void restore(uint64_t slot, const Record& record, uint64_t data_blocks, uint64_t highest_rank);
  void finish_restoring();

  Page* find(const Key& key);
  std::vector<Page*> shard(size_t number);

  // Evicts pages up to `rank` as needed. Empty if that does not make room.
  Fragments allocate(uint64_t size, uint64_t rank);
  void release(const Fragments& fragments);

  Page& add(Page page);
  void complete(Page& page, uint32_t crc);
  void move(Page& page, Fragments fragments);
  void pin(Page& page);
  void raise(Page& page, uint64_t rank);
  void remove(Page& page);
  void evict(Page& page);
  bool evict_lowest(uint64_t up_to_rank);

  void set_limits(const Limits& limits);
  const Limits& limits() const { return limits_; }
  bool within_limits(const Page& page) const;
  bool overfull() const;

  std::set<uint64_t> take_dirty_blocks() { return std::exchange(dirty_, {}); }
  void mark_dirty(uint64_t block) { dirty_.insert(block); }
  IndexBlock index_block(uint64_t number) const;

  uint64_t pages() const { return pages_; }
  uint64_t used_blocks() const { return blocks_.used(); }
  uint64_t pinned_blocks() const { return pinned_blocks_; }
  uint64_t evictions() const { return evictions_; }
  // How long the evicted pages had gone unused, in all.
  double eviction_age_seconds() const { return eviction_age_seconds_; }

 private:
  static constexpr size_t kTallies = 1 << 21;

  struct KeyHash {
    size_t operator()(const Key& key) const noexcept;
  };
  struct Slot {
    Page* page = nullptr;
    uint32_t fragment = 0;
    uint32_t blocks_before = 0;
  };
  struct Place {
    uint64_t rank;
    uint64_t serial;
    Page* page;

    auto operator<=>(const Place&) const = default;
  };
  using Shard = std::unordered_map<Key, Page, KeyHash>;

  static Place place_of(Page& page) { return {page.rank, page.serial, &page}; }
  Shard& shard_of(const Key& key) { return shards_[(KeyHash{}(key) >> 32) % kShards]; }
  uint8_t& tally_of(const Key& key) { return tallies_[KeyHash{}(key) % kTallies]; }
  Page& insert(const Key& key);
  void erase(Key key);
  bool assemble(Page& page);
  void fill_slots(Page& page);
  void mark_dirty(const Page& page);

  std::array<Shard, kShards> shards_;
  // How many keys share each hash. Most keys that are absent then cost no walk through a shard,
  // which matters because the event loop asks. A tally that has reached its top stays there.
  std::vector<uint8_t> tallies_ = std::vector<uint8_t>(kTallies);
  std::deque<Slot> slots_;
  std::set<Place> eviction_order_;
  std::set<uint64_t> dirty_;
  Space blocks_;
  Space free_slots_;
  Limits limits_;
  uint64_t next_serial_ = 1;
  uint64_t pages_ = 0;
  uint64_t pinned_blocks_ = 0;
  uint64_t evictions_ = 0;
  double eviction_age_seconds_ = 0;
};

}  // namespace kvflow::disk
