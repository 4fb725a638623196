// The published pages that are due for the stores: oldest first, and heads first once some will
// go unwritten, since a page is of no use without those before it.
#pragma once

#include <bit>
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
    if ((page.filling && !page.on_host()) || tree_.cleared(page.node)) return;
    if (size_ > 2 * tree_.page_bound()) compact();
    page.unstored = true;
    const size_t level = std::bit_width((tree_[page.node].depth - 1) / kBlocksInFirstLevel);
    if (level >= levels_.size()) levels_.resize(level + 1);
    levels_[level].push_back({id, page.node, pushes_++});
    ++size_;
  }

  // The next page, or none. A page leaves the queue by losing its `unstored`.
  PageId front() {
    const Entry* next = nullptr;
    for (std::deque<Entry>& level : levels_) {
      for (; !level.empty() && !is_live(level.front()); --size_) level.pop_front();
      if (level.empty() || (next && (shedding || next->turn < level.front().turn))) continue;
      next = &level.front();
    }
    return next ? next->page : kNoPage;
  }
  void clear() { levels_.clear(), size_ = 0; }
  // It may be false, with only dead entries left, until the next `front`.
  bool empty() const { return size_ == 0; }

  // Losing any page of a leaf takes the others with it, so they wait for the stores together.
  bool holds_back(const Page& page) const {
    return enabled && !shedding && page.node != kNoNode && !tree_.cleared(page.node) &&
           std::ranges::any_of(tree_.pages(page.node),
                               [&](PageId id) { return pages_[id].unstored; });
  }

  const bool enabled;     // Whether there is a store.
  bool shedding = false;  // A store lags, so its pages may leave memory unwritten.
  int64_t skipped = 0;    // Those that have.

 private:
  static constexpr uint32_t kBlocksInFirstLevel = 16;  // Each later one doubles the depth.

  struct Entry {
    PageId page;
    NodeId node;
    uint64_t turn;
  };

  // Its page may have been freed, and its number given to one of another depth.
  bool is_live(Entry entry) const {
    const Page& page = pages_[entry.page];
    return page.unstored && page.node == entry.node;
  }

  // Evicted pages leave dead entries behind, which must not pile up behind a slow store.
  void compact() {
    std::unordered_set<PageId> seen;
    for (std::deque<Entry>& level : levels_) {
      size_ -= std::erase_if(
          level, [&](Entry entry) { return !is_live(entry) || !seen.insert(entry.page).second; });
    }
  }

  const PrefixTree& tree_;
  PageRecords& pages_;
  std::vector<std::deque<Entry>> levels_;
  size_t size_ = 0;
  uint64_t pushes_ = 0;
};

}  // namespace kvflow
