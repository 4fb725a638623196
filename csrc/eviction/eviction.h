// The order in which a tier gives up its unused pages.
#pragma once

#include <map>

#include "pages/page.h"

namespace kvflow {

// A request's pages arrive tail first. A page's fields do not change while it is in an order.
class EvictionOrder {
 public:
  virtual ~EvictionOrder() = default;
  virtual void insert(PageId id) = 0;
  virtual void erase(PageId id) = 0;
  // The page to give up next, or none.
  virtual PageId victim() = 0;
};

// The lowest priority first, and within it the least recently used.
class LruOrder final : public EvictionOrder {
 public:
  LruOrder(PageTable& pages, Tier tier) : links_{pages, tier} {}

  void insert(PageId id) override { queue(id).push(id, links_); }
  void erase(PageId id) override { queue(id).erase(id, links_); }

  PageId victim() override {
    if (!ordinary_.empty()) return ordinary_.front;
    for (const auto& [priority, kept] : kept_) {
      if (!kept.empty()) return kept.front;
    }
    return kNoPage;
  }

 private:
  Queue<PageId>& queue(PageId id) {
    uint8_t priority = links_.pages[id].priority;
    return priority ? kept_[priority] : ordinary_;
  }

  TierLinks links_;
  Queue<PageId> ordinary_;
  std::map<uint8_t, Queue<PageId>> kept_;
};

}  // namespace kvflow
