// The promises that admission has made, and whether another one fits.
#pragma once

#include "pages/pool.h"

namespace kvflow {

// A group is charged the slabs that its promised pages fill, or the slabs that its pinned pages
// have claimed if those are more. While the charges sum to no more than the pool, every promised
// page can be had: in a claimed slab, or in a new one that the group is already charged for.
class Ledger {
 public:
  Ledger(const Pool& pool, int groups) : demand(groups), limit(pool.bound()), pool_(pool) {}

  // The slabs left over in the fullest partition, were each group given `pages` and `claims` more.
  // Negative if short.
  int64_t slack(std::span<const int64_t> pages = {}, std::span<const int> claims = {}) const {
    int64_t least = INT64_MAX;
    for_partitions(pages, claims, [&](int64_t left) { least = std::min(least, left); });
    return least;
  }

  // Whether that is not negative.
  bool fits(std::span<const int64_t> pages, std::span<const int> claims = {}) {
    shortfall = 0;
    for_partitions(pages, claims, [&](int64_t left) { shortfall -= std::min<int64_t>(left, 0); });
    return !shortfall;
  }

  // Spreading out keeps more prefixes cached, but only while room is plentiful.
  bool may_claim(int group) const {
    return int64_t{pool_.claimed(group)} * pool_.per_slab(group) < demand[group] ||
           slack() > limit / 8;
  }

  std::vector<int64_t> demand;  // Pages by group. A shared full-attention page counts once.
  int limit;                    // Slabs.
  int64_t shortfall = 0;        // The slabs that the latest `fits` lacked.

 private:
  void for_partitions(std::span<const int64_t> pages, std::span<const int> claims,
                      auto&& visit) const {
    const int64_t slabs = limit - pool_.first();
    int64_t left = slabs;
    for (size_t group = 0; group < demand.size(); ++group) {
      int64_t promised = demand[group] + (pages.empty() ? 0 : pages[group]);
      int64_t claimed = pool_.claimed(group) + (claims.empty() ? 0 : claims[group]);
      int64_t charge = std::max(claimed, ceil_div(promised, pool_.per_slab(group)));
      left -= charge;
      if (pool_.partitioned())
        visit(std::min<int64_t>(slabs, pool_.partition_slabs(group)) - charge);
    }
    if (!pool_.partitioned()) visit(left);
  }

  const Pool& pool_;
};

}  // namespace kvflow
