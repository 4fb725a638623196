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

  // The slabs left over, were each group given `pages` and `claims` more. Negative if short.
  int64_t slack(std::span<const int64_t> pages = {}, std::span<const int> claims = {}) const {
    int64_t left = limit - pool_.first();
    for (size_t group = 0; group < demand.size(); ++group) {
      int64_t promised = demand[group] + (pages.empty() ? 0 : pages[group]);
      int64_t claimed = pool_.claimed(group) + (claims.empty() ? 0 : claims[group]);
      left -= std::max(claimed, ceil_div(promised, pool_.per_slab(group)));
    }
    return left;
  }

  // Whether that is not negative.
  bool fits(std::span<const int64_t> pages, std::span<const int> claims = {}) {
    return (shortfall = -slack(pages, claims)) <= 0;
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
  const Pool& pool_;
};

}  // namespace kvflow
