#include "pages/event_log.h"

#include <ranges>

namespace kvflow {
namespace {

uint64_t short_hash(const Key& key) {
  uint64_t hash;
  std::memcpy(&hash, key.data(), sizeof hash);
  return hash;
}

void reverse_blocks(BlockRun& run) {
  const size_t length = run.tokens.size() / run.hashes.size();
  std::ranges::reverse(run.hashes);
  std::ranges::reverse(run.tokens);
  for (auto block = run.tokens.begin(); block != run.tokens.end(); block += length)
    std::reverse(block, block + length);
}

}  // namespace

void RunList::add(NodeId node, int group, Tier tier, bool stored) {
  const size_t lane = group * kTiers + tier;
  if (lane >= latest_.size()) latest_.resize(lane + 1);
  Open* run = latest_[lane] ? &runs_[latest_[lane] - 1] : nullptr;
  if (run && run->stored != stored) run = nullptr;
  const uint64_t hash = short_hash(tree_.key(node));
  const uint32_t depth = tree_[node].depth;
  const uint64_t parent = stored && depth > 1 ? short_hash(tree_.key(tree_[node].parent)) : 0;
  if (run && stored && hash == run->parent_hash && (run->tail_first || run->hashes.size() == 1)) {
    run->tail_first = true, run->parent_hash = parent, run->depth = depth;
  } else if (!run || (stored && (run->tail_first || parent != run->hashes.back()))) {
    const size_t stretch = run ? run->stretch : runs_.size();
    run = &runs_.emplace_back(Open{{stored, tier, group}, stretch, depth});
    latest_[lane] = runs_.size();
    if (stored) run->parent_hash = parent, run->scope = tree_.scope(node);
  }
  run->hashes.push_back(hash);
  if (!stored) return;
  const Tokens tokens = tree_.tokens(node);
  run->tokens.insert(run->tokens.end(), tokens.begin(), tokens.end());
  tree_.marks.restore(std::span(run->tokens).last(tokens.size()));
  if (!tree_.marks.size()) return;
  if (run->depth == depth)
    read_media_above(*run, node);
  else
    add_media(*run, node);
}

// Until `take`, starts count from the prompt's first token.
void RunList::add_media(Open& run, NodeId node) {
  const Tokens tokens = tree_.tokens(node);
  for (size_t at = 0; at < tokens.size(); ++at) {
    if (tokens[at] < 0)
      run.media.emplace_back((tree_[node].depth - 1) * tokens.size() + at,
                             tree_.marks.label(tokens[at]));
  }
}

// `node` is the run's first block, which an item from further up may reach into.
void RunList::read_media_above(Open& run, NodeId node) {
  const int64_t block = tree_.tokens(node).size();
  if (run.unread == kNoNode) run.unread = node;
  for (; tree_[run.unread].depth; run.unread = tree_[run.unread].parent) {
    if ((int64_t{run.depth} - 1 - tree_[run.unread].depth) * block >= tree_.marks.longest()) break;
    add_media(run, run.unread);
  }
}

std::vector<BlockRun> RunList::take(bool across_tiers) {
  std::ranges::stable_sort(runs_, {}, [&](const Open& run) {
    return std::pair(across_tiers ? 0 : run.stretch, run.depth);
  });
  std::vector<BlockRun> taken;
  for (Open& run : runs_) {
    if (run.tail_first) reverse_blocks(run);
    for (auto& [start, label] : run.media)
      start -= (int64_t{run.depth} - 1) * (run.tokens.size() / run.hashes.size());
    std::erase_if(run.media, [](const auto& item) {
      return item.first + MediaMarks::length_of(item.second) <= 0;
    });
    std::ranges::sort(run.media);
    taken.push_back(std::move(run));
  }
  runs_.clear();
  latest_.clear();
  return taken;
}

void EventLog::note(RunList& list, const Page& page, uint8_t changed, uint8_t tiers) const {
  if (!tree_.whole(page.node) || tree_[page.node].encoded || tree_.cleared(page.node)) return;
  for (Tier tier : {kDevice, kHost}) {
    if (changed >> tier & 1) list.add(page.node, page.group, tier, tiers >> tier & 1);
  }
}

std::vector<BlockRun> EventLog::all_blocks() const {
  RunList list(tree_);
  for (NodeId node : tree_.nodes()) {
    for (PageId id : tree_.pages(node)) {
      const Page& page = pages_[id];
      if (page.announced) note(list, page, page.announced, page.announced);
    }
  }
  return list.take(true);
}

}  // namespace kvflow
