#include "eviction/quotas.h"

#include "eviction/below.h"

namespace kvflow {

void Quotas::set(TenantId tenant, Tier tier, int64_t bytes) {
  name(tenant);
  tenants_[tenant][tier].quota = bytes;
  over_[tier].erase(tenant);
  if (tenants_[tenant][tier].bytes > bytes) over_[tier].insert(tenant);
}

void Quotas::count(TenantId tenant, Tier tier, int64_t bytes) {
  Account& account = tenants_[tenant][tier];
  const bool was_over = account.bytes > account.quota;
  if (((account.bytes += bytes) > account.quota) == was_over) return;
  if (was_over)
    over_[tier].erase(tenant);
  else
    over_[tier].insert(tenant);
}

void Quotas::charge(PageId id, TenantId tenant) {
  if (id != kNoPage && !owners_[id]) owners_[id] = tenant;
}

void Quotas::allocated(std::span<const PageId> ids) {
  for (PageId id : ids) owners_.reset(id);
}

// A page with a priority is the operator's wish, and one that is not published a request's own.
void Quotas::insert(PageId id, Tier tier, bool spare) {
  const TenantId tenant = owners_.get(id);
  if (!tenant || pages_[id].priority || pages_[id].node == kNoNode) return;
  entries_[tier][id] = {{}, tenant, spare};
  tenants_[tenant][tier].queues[!spare].push(id, links(tier));
  count(tenant, tier, pages_.bytes(id));
}

void Quotas::erase(PageId id, Tier tier) {
  const Entry entry = entries_[tier].get(id);
  if (!entry.tenant) return;
  tenants_[entry.tenant][tier].queues[!entry.spare].erase(id, links(tier));
  entries_[tier][id].tenant = 0;
  count(entry.tenant, tier, -pages_.bytes(id));
}

PageId Quotas::surplus(Tier tier) {
  while (!over_[tier].empty()) {
    const auto& [spare, others] = tenants_[*over_[tier].begin()][tier].queues;
    const PageId id = spare.empty() ? others.front : spare.front;
    const PageId below = ranked_below(pages_, id, tier);
    if (below == kNoPage) return id;
    // Whoever has built on it takes it over.
    erase(id, tier);
    owners_[id] = entries_[tier].get(below).tenant;
    insert(id, tier, false);
  }
  return kNoPage;
}

void Quotas::enforce() {
  for (PageId id; (id = surplus(kDevice)) != kNoPage;) {
    pages_.demote(id);
    if (pages_[id].stage[kDevice] == Stage::kClean) pages_.evict(id, kDevice);
  }
  enforce_on_host();
}

void Quotas::enforce_on_host() {
  for (PageId id; (id = surplus(kHost)) != kNoPage;) pages_.evict(id, kHost);
}

}  // namespace kvflow
