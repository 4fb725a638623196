// All that the books tell an eviction policy, and all that they ask it. The policy is in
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
  // The same, for many at once.
  virtual void insert(std::span<const PageId> ids, Tier tier) = 0;
  virtual void erase(std::span<const PageId> ids, Tier tier) = 0;
  // The page to give up next, or none.
  virtual PageId victim(Tier tier) = 0;
  // Whether no request is likely to want it.
  virtual bool is_spare(PageId id) const = 0;
  // Whether the page linked after the victim would be next, if nothing else lay below it.
  virtual bool follows_links(Tier tier) const = 0;

  // What happens to requests. Each call comes before the pages concerned are unpinned, and a
  // policy may keep what it learns in `Sequence::notes`.
  virtual void allocated(std::span<const PageId> ids) = 0;  // They may have been others' ids.
  virtual void opened(Sequence& sequence) = 0;
  virtual void arrived(Sequence& sequence) = 0;  // With a hit, or a miss.
  virtual void published(const Sequence& sequence, BlockRange blocks) = 0;
  virtual void snapshot_taken(const Sequence& sequence, PageId id) = 0;
  virtual void went_stale(const Sequence& sequence, int group, BlockRange blocks) = 0;
  virtual void leaving(Sequence& sequence) = 0;       // The device.
  virtual void closed(const Sequence& sequence) = 0;  // It may evict.
  virtual void copies_ended() = 0;                    // It may evict from the host.

  // The disk ranks by time of use, less a lag in seconds, which never falls along a request.
  virtual void set_disk_bytes(int64_t bytes) = 0;
  virtual float block_lag(const Sequence& sequence, int block) const = 0;
  virtual float page_lag(PageId id) = 0;
};

}  // namespace kvflow
