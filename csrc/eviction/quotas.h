// Whose each unused page is, and which must go because its tenant has more than its quota.
#pragma once

#include <set>

#include "eviction/notes.h"
#include "index/lazy_table.h"
#include "pages/directory.h"

namespace kvflow {

class Quotas {
 public:
  explicit Quotas(PageDirectory& pages) : pages_(pages) {}

  // Until a tenant is named, nothing else need be called.
  bool active() const { return !tenants_.empty(); }
  bool exceeded(Tier tier) const { return !over_[tier].empty(); }
  void name(TenantId tenant) { tenants_.resize(std::max<size_t>(tenants_.size(), tenant + 1)); }
  void set(TenantId tenant, Tier tier, int64_t bytes);
  int64_t cached(TenantId tenant, Tier tier) const {
    return tenant < tenants_.size() ? tenants_[tenant][tier].bytes : 0;
  }

  // A page belongs to the tenant whose request first cached it.
  void charge(PageId id, TenantId tenant);
  void allocated(std::span<const PageId> ids);
  void insert(PageId id, Tier tier, bool spare);
  void erase(PageId id, Tier tier);
  // The least recently used page of a tenant that is over its quota, spare ones first; or none.
  PageId surplus(Tier tier);
  // Sends every such page on its way.
  void enforce();
  void enforce_on_host();

 private:
  struct Account {
    int64_t bytes = 0, quota = INT64_MAX;
    Queue<PageId> queues[2];  // Spare pages, and the others.
  };
  struct Entry {
    Links<PageId> links;
    TenantId tenant;  // In whose queue it is.
    bool spare;
  };

  void count(TenantId tenant, Tier tier, int64_t bytes);
  auto links(Tier tier) {
    return [this, tier](PageId id) -> Links<PageId>& { return entries_[tier][id].links; };
  }

  PageDirectory& pages_;
  std::vector<std::array<Account, kTiers>> tenants_;
  std::set<TenantId> over_[kTiers];
  LazyTable<PageId, TenantId> owners_;
  LazyTable<PageId, Entry> entries_[kTiers];
};

}  // namespace kvflow
