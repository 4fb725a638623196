// The published pages that are due for the stores, oldest first.
#pragma once

#include <deque>
#include <unordered_set>

#include "index/prefix_tree.h"
#include "pages/page.h"

namespace kvflow {

class WriteQueue {
 public:
  WriteQueue(const PrefixTree& tree, PageRecords& pages, bool enabled)
      : enabled(enabled), tree_(tree), pages_(pages) {}

  // Takes only a whole block that can be read.
  void push(PageId id) {
    Page& page = pages_[id];
    if (!enabled || page.unstored || page.node == kNoNode || !tree_.whole(page.node)) return;
    if (page.filling && !page.on_host()) return;
    if (queue_.size() > 2 * tree_.page_bound()) compact();
    page.unstored = true;
    queue_.push_back(id);
  }

  // The oldest page, or none. A page leaves the queue by losing its `unstored`.
  PageId front() {
    while (!queue_.empty() && !pages_[queue_.front()].unstored) queue_.pop_front();
    return queue_.empty() ? kNoPage : queue_.front();
  }
  // It may be false, with only dead entries left, until the next `front`.
  bool empty() const { return queue_.empty(); }

  // Losing any page of a leaf takes the others with it, so they wait for the stores together.
  bool holds_back(const Page& page) const {
    return enabled && !shedding && page.node != kNoNode &&
           std::ranges::any_of(tree_.pages(page.node),
                               [&](PageId id) { return pages_[id].unstored; });
  }

  const bool enabled;     // Whether there is a store.
  bool shedding = false;  // A store lags, so its pages may leave memory unwritten.
  int64_t skipped = 0;    // Those that have.

 private:
  // Evicted pages leave dead entries behind, which must not pile up behind a slow store.
  void compact() {
    std::unordered_set<PageId> seen;
    std::erase_if(queue_,
                  [&](PageId id) { return !pages_[id].unstored || !seen.insert(id).second; });
  }

  const PrefixTree& tree_;
  PageRecords& pages_;
  std::deque<PageId> queue_;
};

}  // namespace kvflow
