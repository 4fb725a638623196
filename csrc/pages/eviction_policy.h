// All that the books tell an eviction policy, and all that they ask it. The policies are in
// csrc/eviction.
#pragma once

#include "pages/sequence.h"

namespace kvflow {

class EvictionPolicy {
 public:
  virtual ~EvictionPolicy() = default;

  // The order in which each tier gives up its unused pages. A request's pages arrive tail first,
  // and a page's fields do not change while it is in an order.
  virtual void insert(PageId id, Tier tier) = 0;
  virtual void erase(PageId id, Tier tier) = 0;
  // The page to give up next, or none.
  virtual PageId victim(Tier tier) = 0;

  // What happens to requests. Each call comes before the pages concerned are unpinned, and a
  // policy may keep what it learns in `Sequence::notes`.
  virtual void allocated(std::span<const PageId>) {}  // Their ids may have been others'.
  virtual void arrived(Sequence&) {}                  // With a hit, or a miss.
  virtual void published(const Sequence&, BlockRange) {}
  virtual void snapshot_taken(const Sequence&, PageId) {}
  virtual void went_stale(const Sequence&, int /*group*/, BlockRange) {}
  virtual void leaving(Sequence&) {}  // The device.

  // The disk ranks by time of use, less a lag in seconds, which never falls along a request.
  virtual void set_disk_bytes(int64_t) {}
  virtual float block_lag(const Sequence&, int /*block*/) const { return 0; }
  virtual float page_lag(PageId) { return 0; }
};

}  // namespace kvflow
