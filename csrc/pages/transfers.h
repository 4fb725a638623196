// Every movement of bytes into or out of pages. Each holds its slots from its start to `finish`.
#pragma once

#include <unordered_map>

#include "pages/directory.h"

namespace kvflow {

// The first three are the numbers of kvflow.devices.device.Route.
enum class Route {
  kDeviceToDevice,
  kDeviceToHost,
  kHostToDevice,
  kZerosToDevice,  // Over a slot's whole stride, after which any group may have it.
  kDeviceToStore,
  kHostToStore,
  kOutside,  // A forward pass, a store's read or a hand-off: the books only hold its device pages.
};

struct Transfer {
  Route route;
  std::vector<std::pair<PageId, PageId>> pages;  // Source and destination; the same in a move.

  bool is_copy() const { return route <= Route::kZerosToDevice; }
  Tier from() const {
    return route == Route::kHostToDevice || route == Route::kHostToStore ? kHost : kDevice;
  }
  Tier to() const { return route == Route::kDeviceToHost ? kHost : kDevice; }
};

class Transfers {
 public:
  explicit Transfers(PageDirectory& pages) : pages_(pages) {}

  Ticket open_fence() { return open(Route::kOutside); }
  // Keeps pinned pages' slots until `fence` ends, if it still runs.
  void hold(std::span<const PageId> ids, Ticket fence) {
    if (!running(fence)) return;
    auto& held = running_[fence].pages;
    for (PageId id : ids) held.emplace_back(id, id), ++pages_[id].busy;
  }
  // Into the device slot of `destination`, from the nearest copy of `source`.
  Ticket copy(PageId source, PageId destination);
  // Zeroes a pinned page's device slot. A `spare` is unpinned, and is freed when that ends.
  void zero(PageId id, bool spare);
  // Into the page's new host slot. The caller has marked its device slot busy.
  void copy_to_host(PageId id);
  // The copies queued since the last call, a batch for each route, for the caller to start.
  std::vector<Ticket> take_queued();
  // The write queue's oldest pages that lie in one tier, or no ticket.
  Ticket take_unstored(int64_t max_bytes);
  void finish(Ticket ticket, bool succeeded);

  const Transfer& operator[](Ticket ticket) const { return running_.at(ticket); }
  bool running(Ticket ticket) const { return ticket != kNoTicket && running_.contains(ticket); }
  bool has_queued() const { return !queued_.empty(); }
  bool quiet() const { return running_.empty() && pages_.write_queue.empty(); }
  bool host_busy() const { return count(Route::kDeviceToHost) || count(Route::kHostToDevice); }
  // On the device, being read by a store.
  int64_t storing_bytes() const { return storing_bytes_; }
  // Of the slots that will be free once they are zero.
  int64_t zeroing_bytes() const { return zeroing_bytes_; }
  // Zeroing is tried again after a failure, so the caller must give up on a device that never can.
  bool cannot_zero() const { return zeroings_failed_ >= 64; }
  uint64_t failures() const { return failures_; }
  // Adds its references to `expected`, for an audit.
  void recount(Recount& expected) const;

 private:
  static constexpr int kRoutes = static_cast<int>(Route::kOutside) + 1;

  int count(Route route) const { return counts_[static_cast<int>(route)]; }
  Ticket open(Route route);
  Ticket fill(Route route, PageId source, PageId destination);
  void count_spare(PageId id, int change);
  Ticket enqueue(Route route, PageId source, PageId destination);

  PageDirectory& pages_;
  std::unordered_map<Ticket, Transfer> running_;
  std::vector<Ticket> queued_;
  Ticket joinable_[kRoutes] = {};  // The batch that further copies join.
  int counts_[kRoutes] = {};
  uint32_t last_ticket_ = 0;
  int64_t storing_bytes_ = 0, zeroing_bytes_ = 0;
  int zeroings_failed_ = 0;  // In a row.
  uint64_t failures_ = 0;
};

}  // namespace kvflow
