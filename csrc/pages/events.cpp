// What subscribers are told about whole blocks that enter and leave a tier.
#include "pages/pages.h"

namespace kvflow {
namespace {

uint64_t short_hash(const Key& key) {
  uint64_t hash;
  std::memcpy(&hash, key.data(), sizeof hash);
  return hash;
}

}  // namespace

BlockEvent Pages::describe(PageId id, Tier tier, bool stored) const {
  NodeId node = pages_[id].node;
  BlockEvent event{stored, tier, pages_[id].group, short_hash(tree.key(node)), 0, {}, {}};
  if (!stored) return event;
  if (tree[node].depth > 1) event.parent_hash = short_hash(tree.key(tree[node].parent));
  for (Token token : tree.tokens(node)) event.tokens.push_back(tree.marks.original(token));
  event.scope = tree.scope(node);
  return event;
}

void Pages::announce(PageId id, uint8_t tiers) {
  uint8_t changed = pages_[id].announced ^ tiers;
  pages_[id].announced = tiers;
  for (Tier tier : {kDevice, kHost}) {
    if (changed >> tier & 1) events.push_back(describe(id, tier, tiers >> tier & 1));
  }
}

void Pages::start_events() {
  if (announcing_) return;
  tree.start_keys();
  announcing_ = true;
  for (uint32_t index = 1; index < ids_.end(); ++index) {
    if (pages_[PageId{index}].node != kNoNode) refile(PageId{index});
    events.clear();
  }
}

void Pages::stop_events() {
  announcing_ = false;
  events.clear();
  for (uint32_t index = 1; index < ids_.end(); ++index) pages_[PageId{index}].announced = 0;
}

std::vector<BlockEvent> Pages::all_blocks() const {
  std::vector<BlockEvent> found;
  for (NodeId root : tree.roots()) {
    for (NodeId node : tree.subtree(root)) {
      for (size_t group = 0; group < groups.size(); ++group) {
        PageId id = tree.page(node, group);
        for (Tier tier : {kDevice, kHost}) {
          if (pages_[id].announced >> tier & 1) found.push_back(describe(id, tier, true));
        }
      }
    }
  }
  return found;
}

}  // namespace kvflow
