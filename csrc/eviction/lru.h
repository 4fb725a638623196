// The lowest priority first, and within it the least recently used.
#pragma once

#include <map>

#include "pages/directory.h"

namespace kvflow {

class Lru final : public EvictionPolicy {
 public:
  explicit Lru(PageDirectory& pages) : pages_(pages) {}

  void insert(PageId id, Tier tier) override { queue(id, tier).push(id, pages_.links(tier)); }
  void erase(PageId id, Tier tier) override { queue(id, tier).erase(id, pages_.links(tier)); }

  PageId victim(Tier tier) override {
    if (!ordinary_[tier].empty()) return ordinary_[tier].front;
    for (const auto& [priority, kept] : kept_[tier]) {
      if (!kept.empty()) return kept.front;
    }
    return kNoPage;
  }

 private:
  Queue<PageId>& queue(PageId id, Tier tier) {
    uint8_t priority = pages_[id].priority;
    return priority ? kept_[tier][priority] : ordinary_[tier];
  }

  PageDirectory& pages_;
  Queue<PageId> ordinary_[kTiers];
  std::map<uint8_t, Queue<PageId>> kept_[kTiers];
};

}  // namespace kvflow
