// The order in which each tier gives up its unused pages. What is known outranks what is guessed:
// spare pages go first, then the ordinary ones, then those claimed, then those given a priority.
#pragma once

#include <map>

#include "eviction/adaptive.h"
#include "eviction/quotas.h"

namespace kvflow {

// Who has a claim on a cached prefix, in rising order of certainty.
enum Claimant { kConversation, kWaitingRequest };

class Ranking {
 public:
  struct Marks {
    bool spare : 1;
    bool resume_point : 1;     // Until its conversation moves on.
    bool fork : 1;             // A resume point for good.
    uint8_t apart : 2;         // The tiers in which it is ranked, and not as an ordinary page.
    uint8_t among_spares : 2;  // Those of them in which it is ranked as a spare.
  };

  Ranking(PageDirectory& pages, bool adaptive) : quotas(pages), pages_(pages) {
    if (adaptive) this->adaptive.emplace(pages);
  }

  void insert(PageId id, Tier tier) {
    if (!insert_special(id, tier)) insert_ordinary({&id, 1}, tier);
  }
  void erase(PageId id, Tier tier) {
    if (quotas.active()) quotas.erase(id, tier);
    is_apart(id, tier) ? take_back(id, tier) : erase_ordinary(id, id, tier);
  }
  void insert(std::span<const PageId> ids, Tier tier);
  void erase(std::span<const PageId> ids, Tier tier);
  PageId victim(Tier tier);
  void allocated(std::span<const PageId> ids);
  void set_spare(PageId id, bool spare);

  // `claim.pages` are tail first. Of one kind of claimant's pages, the latest serial's go first.
  void claim(Claim& claim, Claimant claimant, uint64_t serial);
  void release(Claim& claim, Claimant claimant);
  // The serial of the page's one claim, or 0 if it has more or none.
  uint64_t sole_claim(PageId id, Claimant claimant) const;

  LazyTable<PageId, Marks> marks;
  std::optional<Adaptive>
      adaptive;  // Without it, the least recently used ordinary page goes first.
  Quotas quotas;

 private:
  using Queues = std::map<uint64_t, Queue<PageId>>;
  struct Claims {
    uint64_t serial, since;
    uint32_t count;
  };

  bool is_apart(PageId id, Tier tier) const { return marks.get(id).apart >> tier & 1; }
  // Returns whether the page needs no place among the ordinary ones.
  bool insert_special(PageId id, Tier tier) {
    const bool spare = marks.get(id).spare;
    if (quotas.active()) quotas.insert(id, tier, spare);
    return (spare || claimed_ || pages_[id].priority) && set_apart(id, tier);
  }
  void insert_ordinary(std::span<const PageId> ids, Tier tier) {
    adaptive ? adaptive->insert(ids, tier) : lru_[tier].push(ids, pages_.links(tier));
  }
  void erase_ordinary(PageId first, PageId last, Tier tier) {
    adaptive ? adaptive->erase(first, last, tier)
             : lru_[tier].erase(first, last, pages_.links(tier));
  }
  bool set_apart(PageId id, Tier tier);
  void take_back(PageId id, Tier tier);
  void rank_anew(PageId id);

  PageDirectory& pages_;
  Queue<PageId> spares_[kTiers], lru_[kTiers];
  Queues apart_[kTiers];
  LazyTable<PageId, uint64_t> ranks_[kTiers];
  LazyTable<PageId, Claims> claims_[2];  // By claimant.
  int64_t claimed_ = 0;                  // The claims that hold pages.
  uint64_t claims_made_ = 0;
};

}  // namespace kvflow
