#include "pages/event_log.h"

namespace kvflow {
namespace {

uint64_t short_hash(const Key& key) {
  uint64_t hash;
  std::memcpy(&hash, key.data(), sizeof hash);
  return hash;
}

}  // namespace

BlockEvent EventLog::describe(PageId id, Tier tier, bool stored) const {
  NodeId node = pages_[id].node;
  BlockEvent event{stored, tier, pages_[id].group, short_hash(tree_.key(node)), 0, {}, {}};
  if (!stored) return event;
  if (tree_[node].depth > 1) event.parent_hash = short_hash(tree_.key(tree_[node].parent));
  for (Token token : tree_.tokens(node)) event.tokens.push_back(tree_.marks.original(token));
  event.scope = tree_.scope(node);
  return event;
}

void EventLog::announce(PageId id, uint8_t tiers) {
  uint8_t changed = pages_[id].announced ^ tiers;
  pages_[id].announced = tiers;
  for (Tier tier : {kDevice, kHost}) {
    if (changed >> tier & 1) events_.push_back(describe(id, tier, tiers >> tier & 1));
  }
}

uint8_t EventLog::tiers_of(const Page& page) const {
  if (page.node == kNoNode || !tree_.whole(page.node) || tree_[page.node].encoded) return 0;
  return page.readable_on_device() << kDevice | page.on_host() << kHost;
}

void EventLog::set_active(bool active) {
  if (std::exchange(active_, active) == active) return;
  events_.clear();
  if (active) tree_.start_keys();
  for (NodeId node : tree_.nodes()) {
    for (PageId id : tree_.pages(node)) pages_[id].announced = active ? tiers_of(pages_[id]) : 0;
  }
}

std::vector<BlockEvent> EventLog::all_blocks() const {
  std::vector<BlockEvent> found;
  for (NodeId node : tree_.nodes()) {
    for (PageId id : tree_.pages(node)) {
      for (Tier tier : {kDevice, kHost}) {
        if (pages_[id].announced >> tier & 1) found.push_back(describe(id, tier, true));
      }
    }
  }
  return found;
}

}  // namespace kvflow
