// One block of one group, wherever its copies live.
#pragma once

#include "index/table.h"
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

struct Page {
  Slot slot[kTiers] = {kNoSlot, kNoSlot};
  Links<PageId> links[kTiers] = {};
  NodeId node{};               // None while the page is private.
  uint32_t users = 0;          // Requests that need it on the device.
  uint32_t host_users = 0;     // Suspended requests that need it on the host.
  uint32_t busy[kTiers] = {};  // Copies and forward passes that touch each slot.
  Ticket pending{};            // What must end before others may read the device slot.
  float used_at = 0;           // Seconds, on the manager's clock.
  uint32_t tick = 0;           // The same moment, counted in releases.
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
  uint8_t announced : 2 = 0;    // The tiers in which subscribers believe it to be.

  bool on_device() const { return slot[kDevice] != kNoSlot; }
  bool on_host() const { return slot[kHost] != kNoSlot && !writing; }
  bool readable_on_device() const { return on_device() && !filling; }
  bool in_use(Tier tier) const {
    return slot[tier] != kNoSlot && (busy[tier] || (tier == kDevice ? users : host_users));
  }
};

using PageRecords = Table<PageId, Page>;

// Finds a page's links in one tier, for Queue.
struct TierLinks {
  PageRecords& pages;
  Tier tier;
  Links<PageId>& operator()(PageId id) const { return pages[id].links[tier]; }
};

}  // namespace kvflow
