#include "eviction/reuse_model.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

namespace kvflow {
namespace {

constexpr int kEpochsPerFit = 4;
// The half-life of evidence, in epochs, and what is left of it after an epoch of doubt.
constexpr float kEvidenceLife = 512, kLeftInDoubt = 0.8f;
// A category departs from its prior once it has had about this many returns.
constexpr float kPriorReturns = 2;
// How much evidence about one age counts for the next.
constexpr float kNeighbour = 0.75f;
// The most returns that one age passes on to its neighbours.
constexpr float kLoudest = 32;
// Nothing is planned on fewer returns.
constexpr float kMinReturns = 64;
// Worth falls at least this much from bin to bin, so that among equals the oldest goes.
constexpr float kTilt = 0.02f;
constexpr float kLeastHazard = 0x1p-24f;

// The largest value in [low, high] for which `fits` holds.
float bisect(float low, float high, auto&& fits) {
  for (int step = 0; step < 14; ++step) {
    float middle = (low + high) / 2;
    (fits(middle) ? low : high) = middle;
  }
  return low;
}

}  // namespace

ReuseModel::ReuseModel() : categories_(kCategories), cohorts_(kHorizon) {
  plan_.fill(lru_age_);
  shares_.fill(1);
}

int ReuseModel::bin_of(uint32_t age) {
  static constexpr auto kBinOf = [] {
    std::array<uint8_t, kHorizon> bins{};
    for (int bin = 0; bin < kBins; ++bin)
      std::fill(bins.begin() + kEdges[bin], bins.begin() + kEdges[bin + 1], bin);
    return bins;
  }();
  return kBinOf[age];
}

void ReuseModel::count(int category, uint32_t age, int blocks) {
  if (age >= kHorizon || age > now_) return;
  int32_t& cohort = cohorts_[(now_ - age) % kHorizon][category];
  blocks = std::max(blocks, -cohort);  // A very old sighting's epoch may have wrapped around.
  cohort += blocks;
  Category& counted = categories_[category];
  counted.idle[bin_of(age)] += blocks;
  if (!std::exchange(counted.active, true)) active_.push_back(category);
}

void ReuseModel::add(int category, int blocks) {
  count(category, 0, blocks);
  if (std::exchange(run_category_, category) != category) run_blocks_ = 0;
  categories_[category].added += blocks;
  categories_[category].added_squares += blocks * (2.f * run_blocks_ + blocks);
  run_blocks_ += blocks;
}

void ReuseModel::remove(int category, uint32_t age, int blocks, bool hit) {
  count(category, age, -blocks);
  if (!hit || age >= kHorizon) return;
  categories_[category].hits[bin_of(age)] += blocks;
  request_returned_ |= age > 0;
}

void ReuseModel::end_request() {
  returns_ += std::exchange(request_returned_, false);
  run_blocks_ = 0;
}

void ReuseModel::age_cohorts() {
  ++now_;
  for (int index : active_) {
    Category& category = categories_[index];
    for (int bin = 0; bin < kBins; ++bin) category.exposure[bin] += category.idle[bin];
  }
  for (int bin = 0; bin < kBins && kEdges[bin + 1] <= int64_t{now_}; ++bin) {
    const auto& crossing = cohorts_[(now_ - kEdges[bin + 1]) % kHorizon];
    for (int index : active_) {
      Curve& idle = categories_[index].idle;
      idle[bin] = std::max(0.f, idle[bin] - crossing[index]);
      if (bin + 1 < kBins) idle[bin + 1] += crossing[index];
    }
  }
  cohorts_[now_ % kHorizon].fill(0);
}

// How many hits there were, around each age, for each one predicted.
ReuseModel::Curve ReuseModel::surprise(const Evidence& seen) {
  const auto& [hits, expected] = seen;
  Curve near_hits = hits, near_expected = expected;
  for (int step : {1, -1}) {
    float carried_hits = 0, carried_expected = 0;
    for (int bin = step > 0 ? 0 : kBins - 1; 0 <= bin && bin < kBins; bin += step) {
      near_hits[bin] += carried_hits;
      near_expected[bin] += carried_expected;
      // A busy age, such as that of a system prompt, must not drown its neighbours.
      float say = std::min(1.f, kLoudest / (hits[bin] + expected[bin] + 1));
      carried_hits = kNeighbour * (carried_hits + say * hits[bin]);
      carried_expected = kNeighbour * (carried_expected + say * expected[bin]);
    }
  }
  Curve ratio;
  for (int bin = 0; bin < kBins; ++bin)
    ratio[bin] = (near_hits[bin] + kPriorReturns) / (near_expected[bin] + kPriorReturns);
  return ratio;
}

// A block must live through its quiet ages to reach its busy ones, so those are averaged.
ReuseModel::Worth ReuseModel::worth_of(const Curve& hazard) {
  struct Span {
    float hits, time;
    int end;
  };
  std::array<Span, kBins> spans;
  int count = 0;
  float waiting = 1;
  for (int bin = 0; bin < kBins; ++bin) {
    float width = kEdges[bin + 1] - kEdges[bin];
    float time = waiting * width / (1 + hazard[bin] * width);
    Span span{time * hazard[bin], time, bin + 1};
    waiting = std::max(time / width, kLeastHazard);
    for (; count && spans[count - 1].hits / spans[count - 1].time < span.hits / span.time; --count)
      span = {span.hits + spans[count - 1].hits, span.time + spans[count - 1].time, span.end};
    spans[count++] = span;
  }
  Worth worth{.span_ends = 1};
  for (int index = 0, bin = 0; index < count; ++index) {
    float level = std::log2(std::max(spans[index].hits / spans[index].time, kLeastHazard));
    for (; bin < spans[index].end; ++bin) worth.level[bin] = level - kTilt * bin;
    worth.span_ends |= 1 << bin;
  }
  return worth;
}

// The age at which `worth` falls to `price`.
float ReuseModel::age_at(const Worth& of, float price) {
  const Curve& worth = of.level;
  auto middle = [](int bin) { return (kEdges[bin] + kEdges[bin + 1]) / 2.f; };
  int bin = 0;
  for (float value : worth) bin += value > price;
  if (bin == 0) return 0;
  if (bin == kBins) return kHorizon;
  float part = (worth[bin - 1] - price) / (worth[bin - 1] - worth[bin]);
  return middle(bin - 1) + part * (middle(bin) - middle(bin - 1));
}

float ReuseModel::blocks_under(const Curve& idle, float age) {
  int last = bin_of(std::min<int>(age, kHorizon - 1));
  float blocks = idle[last] * (age - kEdges[last]) / (kEdges[last + 1] - kEdges[last]);
  for (int bin = 0; bin < last; ++bin) blocks += idle[bin];
  return blocks;
}

// Where a block's worth peaks late, half the blocks kept to the peak earn more than all of them
// kept for half as long.
float ReuseModel::keep(int category, float lot) const {
  float age = plan_[category];
  uint32_t ends = categories_[category].worth.span_ends;
  if (age >= kHorizon) return age;
  int first = bin_of(age), last = first + 1;
  while (!(ends >> first & 1)) --first;
  while (!(ends >> last & 1)) ++last;
  if (last == first + 1) return age;
  return lot * (kEdges[last] - kEdges[first]) < age - kEdges[first] ? kEdges[last] : kEdges[first];
}

ReuseModel::Curve ReuseModel::pooled_hazard() const {
  Curve hits{}, exposure{}, hazard;
  float blocks = 0, runs = 0;
  for (int index : active_) {
    const Category& category = categories_[index];
    for (int bin = 0; bin < kBins; ++bin) {
      hits[bin] += category.hits[bin];
      exposure[bin] += category.exposure[bin];
    }
    blocks += category.added;
    runs += category.added / category.run();
  }
  // An age that few blocks have reached is taken to be half as good as the one before.
  const float run = blocks / runs;
  float guess = 1;
  for (int bin = 0; bin < kBins; ++bin) {
    float weight =
        std::min(run / guess, exposure[bin] / 4 + 4 * run * (kEdges[bin + 1] - kEdges[bin]));
    hazard[bin] = (hits[bin] + weight * guess) / (exposure[bin] + weight);
    guess = std::max(hazard[bin] / 2, kLeastHazard);
  }
  return hazard;
}

// Each category starts from the hazard of all blocks, and is corrected by ever narrower evidence.
void ReuseModel::fit() {
  const Curve pooled = pooled_hazard();
  pooled_worth_ = worth_of(pooled);
  std::array<Curve, kCategories> hazards;
  for (int index : active_) hazards[index] = pooled;
  auto correct_by = [&](auto group_of) {
    std::array<Evidence, kCategories> groups;
    std::array<std::optional<Curve>, kCategories> ratios;
    for (int index : active_) {
      const Category& category = categories_[index];
      auto& [actual, expected] = groups[group_of(index)];
      const float weight = 1 / category.run();
      for (int bin = 0; bin < kBins; ++bin) {
        actual[bin] += weight * category.hits[bin];
        expected[bin] += weight * category.exposure[bin] * hazards[index][bin];
      }
    }
    for (int index : active_) {
      auto& ratio = ratios[group_of(index)];
      if (!ratio) ratio = surprise(groups[group_of(index)]);
      for (int bin = 0; bin < kBins; ++bin) hazards[index][bin] *= (*ratio)[bin];
    }
  };
  correct_by([](int index) { return index / kColumns; });
  correct_by([](int index) { return index / (kRows * kColumns) * kColumns + index % kColumns; });
  correct_by([](int index) { return index; });
  for (Category& category : categories_) category.worth = pooled_worth_;
  for (int index : active_) categories_[index].worth = worth_of(hazards[index]);
}

// Finds the price of room at which the blocks that are worth it just fill the tier.
void ReuseModel::make_plan(float room) {
  float price = -bisect(-16, 32, [&](float cheapness) {
    float blocks = 0;
    for (int index : active_) {
      const Category& category = categories_[index];
      blocks += blocks_under(category.idle, age_at(category.worth, -cheapness));
    }
    return blocks <= room;
  });
  for (int index = 0; index < kCategories; ++index)
    plan_[index] = age_at(categories_[index].worth, price);
  float marginal = bisect(-32, 16, [&](float p) { return age_at(pooled_worth_, p) >= lru_age_; });
  for (int discount = 1; discount < kDiscounts; ++discount)
    shares_[discount] = std::min(1.f, age_at(pooled_worth_, marginal + discount) / lru_age_);
}

void ReuseModel::next_epoch(float room) {
  Curve idle{};
  for (int index : active_) {
    for (int bin = 0; bin < kBins; ++bin) idle[bin] += categories_[index].idle[bin];
  }
  bool crowded = blocks_under(idle, kHorizon) > room;
  bool informed = crowded && returns_ >= kMinReturns;
  if (now_ % kEpochsPerFit == 0) {
    lru_age_ =
        crowded ? bisect(0.5f, kHorizon, [&](float age) { return blocks_under(idle, age) <= room; })
                : kEpochsPerTurnover;
    if (informed) {
      fit();
      make_plan(room);
    } else {
      plan_.fill(lru_age_);
      shares_.fill(1);
    }
    fade(std::exp2(-kEpochsPerFit / kEvidenceLife));
  }
  age_cohorts();
}

void ReuseModel::doubt() { fade(kLeftInDoubt); }

void ReuseModel::fade(float kept) {
  // The floor keeps long-unused categories clear of slow subnormal arithmetic.
  auto shrink = [&](float& sum) { sum = std::max(sum * kept, kLeastHazard); };
  shrink(returns_);
  for (int index : active_) {
    Category& category = categories_[index];
    std::ranges::for_each(category.hits, shrink);
    std::ranges::for_each(category.exposure, shrink);
    if (category.added < 1) continue;
    shrink(category.added);
    shrink(category.added_squares);
  }
}

}  // namespace kvflow
