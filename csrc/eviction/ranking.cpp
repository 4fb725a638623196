#include "eviction/ranking.h"

#include "eviction/below.h"

namespace kvflow {

bool Ranking::set_apart(PageId id, Tier tier) {
  constexpr int kSerialBits = 54;
  uint64_t rank = uint64_t{pages_[id].priority} << (kSerialBits + 2);
  for (Claimant claimant : {kWaitingRequest, kConversation}) {
    if (Claims claims = claims_[claimant].get(id); claims.count && !rank)
      rank = ((uint64_t{2} + claimant) << kSerialBits) - claims.serial;
  }
  Marks& own = marks[id];
  if (!rank && !own.spare) return false;
  own.apart |= 1 << tier;
  own.among_spares |= !rank << tier;
  (rank ? apart_[tier][ranks_[tier][id] = rank] : spares_[tier]).push(id, pages_.links(tier));
  return true;
}

void Ranking::take_back(PageId id, Tier tier) {
  Marks& own = marks[id];
  const bool spare = own.among_spares >> tier & 1;
  own.apart &= ~(1 << tier), own.among_spares &= ~(1 << tier);
  if (spare) return spares_[tier].erase(id, pages_.links(tier));
  auto queue = apart_[tier].find(ranks_[tier][id]);
  queue->second.erase(id, pages_.links(tier));
  if (queue->second.empty()) apart_[tier].erase(queue);
}

void Ranking::insert(std::span<const PageId> ids, Tier tier) {
  size_t begin = 0;
  const bool all_ordinary =
      marks.untouched() && !quotas.active() && !claimed_ && !pages_.has_priorities;
  for (size_t at = 0; at < ids.size() && !all_ordinary; ++at) {
    if (!insert_special(ids[at], tier)) continue;
    if (begin < at) insert_ordinary(ids.subspan(begin, at - begin), tier);
    begin = at + 1;
  }
  insert_ordinary(ids.subspan(begin), tier);
}

// Pages that were ranked together are linked together, and leave in one cut.
void Ranking::erase(std::span<const PageId> ids, Tier tier) {
  const TierLinks links = pages_.links(tier);
  for (auto next = ids.begin(); next != ids.end();) {
    const PageId first = *next++;
    if (quotas.active() || is_apart(first, tier)) {
      erase(first, tier);
      continue;
    }
    while (next != ids.end() && links(next[-1]).next == *next) ++next;
    erase_ordinary(first, next[-1], tier);
  }
}

PageId Ranking::victim(Tier tier) {
  if (PageId id = quotas.active() ? quotas.surplus(tier) : kNoPage; id != kNoPage) return id;
  const Queues& apart = apart_[tier];
  if (!spares_[tier].empty()) return spares_[tier].front;
  PageId id = lru_[tier].front;
  while (adaptive && (id = adaptive->victim(tier)) != kNoPage) {
    // Every hit below needs this page, so it moves behind one of those, and shares its fate.
    const PageId below = ranked_below(pages_, id, tier);
    if (below == kNoPage || is_apart(below, tier)) break;
    adaptive->move_behind(id, below, tier);
  }
  return id != kNoPage || apart.empty() ? id : apart.begin()->second.front;
}

void Ranking::allocated(std::span<const PageId> ids) {
  marks.reset(ids);
  if (adaptive) adaptive->allocated(ids);
  if (quotas.active()) quotas.allocated(ids);
  if (!claimed_) return;
  for (auto& claims : claims_) claims.reset(ids);
}

void Ranking::rank_anew(PageId id) {
  for (Tier tier : {kDevice, kHost}) {
    if (pages_[id].stage[tier] == Stage::kRanked) erase(id, tier), insert(id, tier);
  }
}

void Ranking::set_spare(PageId id, bool spare) {
  if (id == kNoPage || marks[id].spare == spare) return;
  marks[id].spare = spare;
  rank_anew(id);
}

void Ranking::claim(Claim& claim, Claimant claimant, uint64_t serial) {
  claim.made = ++claims_made_;
  claimed_ += !claim.pages.empty();
  for (PageId id : claim.pages) {
    Claims& claims = claims_[claimant][id];
    if (!claims.count++)
      claims.since = claim.made;
    else if (claims.serial <= serial)
      continue;
    claims.serial = serial;
    rank_anew(id);
  }
}

void Ranking::release(Claim& claim, Claimant claimant) {
  for (PageId id : claim.pages) {
    // The page may have been evicted, and its id given to another.
    Claims& claims = claims_[claimant][id];
    if (claims.count && claims.since <= claim.made && !--claims.count) rank_anew(id);
  }
  claimed_ -= !claim.pages.empty();
  claim = {};
}

uint64_t Ranking::sole_claim(PageId id, Claimant claimant) const {
  Claims claims = claims_[claimant].get(id);
  return claims.count == 1 ? claims.serial : 0;
}

}  // namespace kvflow
