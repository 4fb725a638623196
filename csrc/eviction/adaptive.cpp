#include "eviction/adaptive.h"

#include <cmath>

namespace kvflow {
namespace {

// By how many halvings `worth` falls short of 1.
int discount_for(float worth) {
  if (worth >= 1) return 0;
  return std::min(-std::ilogb(std::max(worth, 0x1p-16f)) - 1, ReuseModel::kDiscounts - 1);
}

}  // namespace

Adaptive::Adaptive(PageDirectory& pages)
    : pages_(pages), layout_(pages.layout), block_tokens_(layout_.block_tokens) {
  for (int group = 0; group < layout_.size(); ++group) {
    const Group& one = layout_.groups[group];
    (one.full() ? full_bytes_ : one.state() ? state_bytes_ : window_bytes_) += one.page_bytes;
    if (one.full()) full_group_ = group;
  }
}

Adaptive::Queues::iterator Adaptive::queue(PageId id, Tier tier) {
  auto& [queues, latest] = orders_[tier];
  uint64_t key = uint64_t{pages_[id].priority} << 32 | terms_[tier][id].filed;
  if (latest == queues.end() || latest->first != key) latest = queues.try_emplace(key).first;
  return latest;
}

void Adaptive::insert(PageId id, Tier tier) {
  const Page& page = pages_[id];
  const std::optional<Forecast>& forecast = forecasts_[tier];
  Term& term = terms_[tier][id];
  if (!forecast)
    term.filed = 0;
  else if (tier == kHost && page.on_device() && !page.leaving)
    term.filed = forecast->lru_due();  // A spare copy. It is ranked anew when the page leaves.
  else
    term.filed = std::max<uint32_t>(term.due, term.discounted ? 0 : forecast->least_due());
  queue(id, tier)->second.push(id, pages_.links(tier));
}

void Adaptive::erase(PageId id, Tier tier) {
  auto& [queues, latest] = orders_[tier];
  TierLinks links = pages_.links(tier);
  auto [previous, next] = links(id);
  if (previous != kNoPage && next != kNoPage) return Queue<PageId>().erase(id, links);
  auto found = queues.begin()->second.front == id ? queues.begin() : queue(id, tier);
  found->second.erase(id, links);
  if (!found->second.empty()) return;
  queues.erase(found);
  latest = queues.end();
}

void Adaptive::allocated(std::span<const PageId> ids) {
  for (PageId id : ids) {
    for (auto& terms : terms_) terms.reset(id);
    lags_.reset(id);
  }
}

void Adaptive::published(const Sequence& sequence, BlockRange blocks) {
  if (!disk_bytes_) return;
  for (int group : layout_.block_groups) {
    for (int block = blocks.begin; block < blocks.end; ++block)
      lags_[sequence.holdings[group].pages[block]] = block_lag(sequence, block);
  }
}

void Adaptive::snapshot_taken(const Sequence& sequence, PageId id) {
  if (disk_bytes_) lags_[id] = block_lag(sequence, sequence.committed / block_tokens_ - 1);
  rate_snapshot(sequence, sequence.snapshots.size() - 1);
}

// The host keeps what the device gives up, so it plans for the room of both.
int64_t Adaptive::tier_bytes(int tier) const {
  if (tier == kDisk) return disk_bytes_;
  const Pool& pool = pages_.pools[tier];
  int64_t bytes = (pool.bound() - pool.first()) * pool.slab_bytes();
  return tier == kHost && bytes ? bytes + tier_bytes(kDevice) : bytes;
}

// Window pages and snapshots come and go by themselves, so a block's cost is measured.
Room Adaptive::room(int tier) const {
  int64_t bytes = 0, blocks = 0, bytes_in_use = 0;
  for (Tier holder : {kDevice, kHost}) {
    if (holder > tier && full_group_ >= 0) break;
    for (int group = 0; group < layout_.size(); ++group) {
      bytes += pages_.pools[holder].used(group) * layout_.groups[group].page_bytes;
      bytes_in_use += pages_.counters[holder][group].in_use * layout_.groups[group].page_bytes;
      if (group == full_group_) blocks += pages_.pools[holder].used(group);
    }
  }
  if (full_group_ < 0) blocks = pages_.tree.size();
  float block_bytes = std::max<float>(static_cast<float>(bytes) / (blocks + 1), full_bytes_);
  if (tier == kDisk) block_bytes = std::max<float>(block_bytes, full_bytes_ + window_bytes_);
  block_bytes = std::max(block_bytes, 1.f);
  // A tier may have been switched off while the request ran.
  return {std::max(tier_bytes(tier) / block_bytes, 1.f),
          tier == kDisk ? 0 : bytes_in_use / block_bytes};
}

void Adaptive::arrived(Sequence& sequence) {
  if (sequence.dummy || !sequence.publishing) return;
  if (!sequence.notes) sequence.notes = std::make_unique<Visits>();
  int cached = 0;
  for (int tier = 0; tier <= kDisk; ++tier) {
    cached += sequence.reused[tier];
    int64_t bytes = tier_bytes(tier);
    // A request that resumes after a preemption is not a prefix returning.
    if (bytes <= 0 || follows(tier, sequence)) continue;
    auto& forecast = forecasts_[tier];
    float blocks =
        bytes / static_cast<float>(full_bytes_ ? full_bytes_ : window_bytes_ + state_bytes_);
    if (!forecast || !forecast->suits(blocks))
      forecast.emplace(block_tokens_, blocks, forecast ? forecast->latest_due() : 0);
    forecast->arrive(sequence, visit_of(sequence, tier), cached / block_tokens_, room(tier),
                     pages_.now);
  }
}

// A page's term only grows, so a shared block outlasts every branch below it.
void Adaptive::extend(int tier, PageId id, uint32_t due, bool discounted) {
  if (id == kNoPage) return;
  Term& term = terms_[tier][id];
  if (due < term.due) return;
  term.due = due;
  term.discounted = discounted;
}

void Adaptive::leaving(Sequence& sequence) {
  if (!follows(kDevice, sequence)) arrived(sequence);
  for (int tier = 0; tier <= kDisk; ++tier) {
    if (!follows(tier, sequence)) continue;
    Visit& visit = visit_of(sequence, tier);
    Forecast& forecast = *forecasts_[tier];
    forecast.leave(sequence, visit, room(tier), pages_.now);
    if (tier == kDisk) break;
    for (int group : layout_.block_groups) {
      const auto& held = sequence.holdings[group].pages;
      int block = 0;
      for (const Stretch& stretch : visit.stretches) {
        uint32_t due = forecast.due(stretch, 0);
        for (int end = std::min<int>(stretch.end, held.size()); block < end; ++block)
          extend(tier, held[block], due, false);
      }
    }
  }
  if (!state_bytes_ || sequence.tip == kNoNode) return;
  for (size_t index = 0; index <= sequence.snapshots.size(); ++index)
    rate_snapshot(sequence, index);
}

// A window page serves only hits that end within a window after it.
void Adaptive::went_stale(const Sequence& sequence, int group, BlockRange blocks) {
  const int reach = ceil_div(layout_.kind(group).reach(), block_tokens_) + 1;
  const int prompt_blocks = sequence.prompt_length / block_tokens_;
  const float cheapness = full_bytes_ ? static_cast<float>(full_bytes_) / window_bytes_ : 1;
  for (int tier = 0; tier < kTiers; ++tier) {
    if (!follows(tier, sequence)) continue;
    Forecast& forecast = *forecasts_[tier];
    const Visit& visit = visit_of(sequence, tier);
    BlockRange fork = forecast.fork(visit);
    fork.begin -= reach;
    const int resumed_at =
        (sequence.reused[0] + sequence.reused[1] + sequence.reused[2]) / block_tokens_;
    for (int block = blocks.begin; block < blocks.end; ++block) {
      int distance = prompt_blocks - block - reach;
      bool at_resume_point = distance <= 0 || block < resumed_at || fork.contains(block);
      int discount = at_resume_point ? 0 : discount_for(forecast.resume_rate(distance) * cheapness);
      extend(tier, sequence.holdings[group].pages[block], forecast.due(visit.at(block), discount),
             forecast.shortens(discount));
    }
  }
}

// Compares the work that a snapshot saves per byte, its attention pages included, with the average.
int Adaptive::snapshot_discount(int blocks_saved) {
  constexpr float kSnapshotsAveraged = 256;
  mean_snapshot_blocks_ += (blocks_saved - mean_snapshot_blocks_) / kSnapshotsAveraged;
  auto per_byte = [&](float blocks) { return blocks / (blocks * full_bytes_ + state_bytes_); };
  return discount_for(per_byte(blocks_saved) / per_byte(std::max(mean_snapshot_blocks_, 1.f)));
}

// A snapshot saves the work since the one before it. The index past the last is the final state.
void Adaptive::rate_snapshot(const Sequence& sequence, size_t index) {
  const PrefixTree& tree = pages_.tree;
  NodeId node = index < sequence.snapshots.size() ? sequence.snapshots[index] : sequence.tip;
  int depth = tree[node].depth, before = index ? tree[sequence.snapshots[index - 1]].depth : 0;
  if (depth <= before) return;
  int discount = snapshot_discount(depth - before);
  for (int tier = 0; tier < kTiers; ++tier) {
    if (!follows(tier, sequence)) continue;
    Forecast& forecast = *forecasts_[tier];
    uint32_t due = forecast.due(visit_of(sequence, tier).at(depth - 1), discount);
    for (int group : layout_.state_groups)
      extend(tier, tree.page(node, group), due, forecast.shortens(discount));
  }
}

}  // namespace kvflow
