#include "eviction/adaptive.h"

#include <cmath>

#include "pages/pages.h"

namespace kvflow {
namespace {

// By how many halvings `worth` falls short of 1.
int discount_for(float worth) {
  if (worth >= 1) return 0;
  return std::min(-std::ilogb(std::max(worth, 0x1p-16f)) - 1, ReuseModel::kDiscounts - 1);
}

}  // namespace

// The lowest priority first, then the earliest epoch, then the least recently used.
class Adaptive::Order final : public EvictionOrder {
 public:
  Order(Adaptive& policy, Tier tier)
      : links_{policy.table_, tier},
        terms_(policy.terms_[tier]),
        forecast_(policy.forecasts_[tier]) {}

  void insert(PageId id) override {
    const Page& page = links_.pages[id];
    Term& term = terms_[id];
    if (!forecast_)
      term.filed = 0;
    else if (links_.tier == kHost && page.on_device() && !page.leaving)
      term.filed = forecast_->lru_due();  // A spare copy. It is ranked anew when the page leaves.
    else
      term.filed = std::max<uint32_t>(term.due, term.discounted ? 0 : forecast_->least_due());
    queue(id)->second.push(id, links_);
  }

  void erase(PageId id) override {
    auto [previous, next] = links_(id);
    if (previous != kNoPage && next != kNoPage) return Queue<PageId>().erase(id, links_);
    auto found = queues_.begin()->second.front == id ? queues_.begin() : queue(id);
    found->second.erase(id, links_);
    if (!found->second.empty()) return;
    queues_.erase(found);
    latest_ = queues_.end();
  }

  PageId victim() override { return queues_.empty() ? kNoPage : queues_.begin()->second.front; }

 private:
  using Queues = std::map<uint64_t, Queue<PageId>>;

  Queues::iterator queue(PageId id) {
    uint64_t key = uint64_t{links_.pages[id].priority} << 32 | terms_[id].filed;
    if (latest_ == queues_.end() || latest_->first != key) latest_ = queues_.try_emplace(key).first;
    return latest_;
  }

  TierLinks links_;
  PerPage<Term>& terms_;
  const std::optional<Forecast>& forecast_;
  Queues queues_;
  Queues::iterator latest_ = queues_.end();  // Pages come and go in runs.
};

Adaptive::Adaptive(const Pages& pages, PageTable& table, int block_tokens)
    : pages_(pages), table_(table), block_tokens_(block_tokens) {
  for (int group = 0; group < std::ssize(pages.groups); ++group) {
    const Group& kind = pages.groups[group];
    (kind.full() ? full_bytes_ : kind.recurrent ? state_bytes_ : window_bytes_) += kind.page_bytes;
    if (kind.full()) full_group_ = group;
  }
}

std::unique_ptr<EvictionOrder> Adaptive::make_order(Tier tier) {
  return std::make_unique<Order>(*this, tier);
}

// The host keeps what the device gives up, so it plans for the room of both.
int64_t Adaptive::tier_bytes(int tier) const {
  if (tier == kDisk) return disk_bytes_;
  const Pool& pool = pages_.pool(Tier(tier));
  int64_t bytes = (pool.bound() - pool.first()) * pool.slab_bytes();
  return tier == kHost && bytes ? bytes + tier_bytes(kDevice) : bytes;
}

// Window pages and snapshots come and go by themselves, so a block's cost is measured.
Room Adaptive::room(int tier) const {
  int64_t bytes = 0, blocks = 0, bytes_in_use = 0;
  for (Tier holder : {kDevice, kHost}) {
    if (holder > tier && full_group_ >= 0) break;
    for (int group = 0; group < std::ssize(pages_.groups); ++group) {
      bytes += pages_.pool(holder).used(group) * pages_.groups[group].page_bytes;
      bytes_in_use += pages_.in_use(holder, group) * pages_.groups[group].page_bytes;
      if (group == full_group_) blocks += pages_.pool(holder).used(group);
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

void Adaptive::arrive(Sequence& sequence) {
  if (sequence.dummy || !sequence.publishing) return;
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
    forecast->arrive(sequence, sequence.visits[tier], cached / block_tokens_, room(tier),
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

void Adaptive::leave(Sequence& sequence) {
  if (!follows(kDevice, sequence)) arrive(sequence);
  for (int tier = 0; tier <= kDisk; ++tier) {
    if (!follows(tier, sequence)) continue;
    Visit& visit = sequence.visits[tier];
    Forecast& forecast = *forecasts_[tier];
    forecast.leave(sequence, visit, room(tier), pages_.now);
    if (tier == kDisk) break;
    for (size_t group = 0; group < pages_.groups.size(); ++group) {
      if (pages_.groups[group].recurrent) continue;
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
void Adaptive::window_passed(const Sequence& sequence, int group, BlockRange blocks) {
  const int reach = ceil_div(pages_.groups[group].window, block_tokens_) + 1;
  const int prompt_blocks = sequence.prompt_length / block_tokens_;
  const float cheapness = full_bytes_ ? static_cast<float>(full_bytes_) / window_bytes_ : 1;
  for (int tier = 0; tier < kTiers; ++tier) {
    if (!follows(tier, sequence)) continue;
    Forecast& forecast = *forecasts_[tier];
    const Visit& visit = sequence.visits[tier];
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
    uint32_t due = forecast.due(sequence.visits[tier].at(depth - 1), discount);
    for (size_t group = 0; group < pages_.groups.size(); ++group) {
      if (pages_.groups[group].recurrent)
        extend(tier, tree.page(node, group), due, forecast.shortens(discount));
    }
  }
}

float Adaptive::disk_lag(const Sequence& sequence, int block) {
  const Visit& visit = sequence.visits[kDisk];
  return visit.stretches.empty() ? 0 : visit.at(block).lag;
}

}  // namespace kvflow
