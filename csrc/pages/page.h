// One block of one group, wherever its copies live.
#pragma once

#include "index/lazy_table.h"
#include "index/types.h"

namespace kvflow {

// Which queue a page's slot is in. On the device an unused page goes from ranked to clean.
enum class Stage : uint8_t {
  kNone,     // No slot, or one that may not be evicted.
  kRanked,   // In the tier's eviction order.
  kDirty,    // Chosen to leave the device, and queued for a host slot.
  kWaiting,  // Chosen to leave, once a copy or a forward pass ends.
  kClean,    // Chosen to leave, and free to.
};

// A page in one tier.
struct Copy {
  Slot slot = kNoSlot;
  Links<PageId> links{};
  uint32_t users = 0;  // Requests that need it here. On the host, those are suspended.
  uint32_t busy = 0;   // Copies and forward passes that touch the slot.

  bool exists() const { return slot != kNoSlot; }
  bool in_use() const { return exists() && (busy || users); }
};

// Its own Copy is the device's.
struct Page : Copy {
  NodeId node{};      // None while the page is private.
  Ticket pending{};   // What must end before others may read the device slot.
  float used_at = 0;  // Seconds, on the manager's clock.
  uint16_t group = 0;
  uint8_t priority = 0;
  Stage stage[kTiers] = {};
  bool live : 1 = false;
  bool leaving : 1 = false;     // The eviction order gave it up.
  bool written : 1 = false;     // Its one chance of a host slot is used.
  bool filling : 1 = false;     // A copy into the device slot is running.
  bool writing : 1 = false;     // A copy into the host slot is running.
  bool write_void : 1 = false;  // The owner resumed during that copy, so its result is torn.
  bool unstored : 1 = false;    // Queued for the stores.
  bool lost : 1 = false;        // A copy into it failed.
  bool foreign : 1 = false;     // Its device slot may hold bytes that its group did not write.
  bool spare : 1 = false;       // Its slot is zero, or is being zeroed, and is to be freed unused.
  bool was_zero : 1 = false;    // When it was made.
  bool hosted : 1 = false;      // It has a host slot.
  bool held_on_host : 1 = false;  // Suspended requests need it there.
  uint8_t announced : 2 = 0;      // The tiers in which it can be found, as the event log knows.

  bool on_device() const { return exists(); }
  bool on_host() const { return hosted && !writing; }
  bool readable_on_device() const { return on_device() && !filling; }
};

// The host's copies are kept apart, so that they cost nothing where there is no host.
struct PageRecords : Table<PageId, Page> {
  Copy& in(PageId id, Tier tier) { return tier == kDevice ? (*this)[id] : hosts[id]; }
  Copy in(PageId id, Tier tier) const {
    return tier == kDevice ? Copy((*this)[id]) : hosts.get(id);
  }

  LazyTable<PageId, Copy> hosts;
};

// Finds a page's links in one tier, for Queue.
struct TierLinks {
  PageRecords& pages;
  Tier tier;
  Links<PageId>& operator()(PageId id) const { return pages.in(id, tier).links; }
};

}  // namespace kvflow
