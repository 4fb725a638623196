#include "core/reuse_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvflow {
namespace {

constexpr int kEpochsPerFit = 4;
// Half-lives, in turnovers of the tier.
constexpr float kEvidenceLife = 32, kLeadLife = 4;
// A category departs from its prior once it has had about this many returns.
constexpr float kPriorReturns = 4;
// How much evidence about one age counts for the next.
constexpr float kNeighbour = 0.6f;
// The lead, in standard deviations, at which the plan comes into force.
constexpr float kConfidence = 1;
constexpr float kMinReturns = 16;
// Worth falls at least this much from bin to bin, so that among equals the oldest goes.
constexpr float kTilt = 0.1f;
constexpr float kLeastHazard = 0x1p-24f;

float decay(float life, int epochs) {
  return std::exp2(-epochs / (life * ReuseModel::kEpochsPerTurnover));
}

// The largest value in [low, high] for which `fits` holds.
float bisect(float low, float high, auto&& fits) {
  for (int step = 0; step < 14; ++step) {
    float middle = (low + high) / 2;
    (fits(middle) ? low : high) = middle;
  }
  return low;
}

}  // namespace

ReuseModel::ReuseModel(uint32_t first_epoch)
    : now_(first_epoch), categories_(kCategories), cohorts_(kHorizon) {
  plan_.fill(lru_age_);
  shares_.fill(1);
}

void ReuseModel::Evidence::add(const Evidence& other) {
  for (int bin = 0; bin < kBins; ++bin) {
    hits[bin] += other.hits[bin];
    exposure[bin] += other.exposure[bin];
  }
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

void ReuseModel::hit(int category, uint32_t age, int blocks) {
  if (age >= kHorizon) return;
  categories_[category].seen.hits[bin_of(age)] += blocks;
  auto held = [&](float keep) { return std::clamp(keep - age, 0.f, 1.f); };
  request_lead_ += blocks * (held(plan_[category]) - held(lru_age_));
  if (age) request_hits_ += blocks;
}

void ReuseModel::end_request() {
  float hits = std::exchange(request_hits_, 0), lead = std::exchange(request_lead_, 0);
  returns_ += hits > 0;
  returned_ += hits;
  returned_squares_ += hits * hits;
  lead_ += lead;
  lead_variance_ += lead * lead;
}

void ReuseModel::age_cohorts() {
  ++now_;
  for (int index : active_) {
    Category& category = categories_[index];
    for (int bin = 0; bin < kBins; ++bin) category.seen.exposure[bin] += category.idle[bin];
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

// Scales `prior` by how many hits there were, around each age, for each one that it predicts.
ReuseModel::Curve ReuseModel::refine(const Curve& prior, const Evidence& seen) const {
  const float doubt = kPriorReturns * returned_squares_ / returned_;
  Curve hits, expected, hazard;
  for (int bin = 0; bin < kBins; ++bin) {
    hits[bin] = seen.hits[bin];
    expected[bin] = prior[bin] * seen.exposure[bin];
  }
  Curve near_hits = hits, near_expected = expected;
  for (int step : {1, -1}) {
    float carried_hits = 0, carried_expected = 0;
    for (int bin = step > 0 ? 0 : kBins - 1; 0 <= bin && bin < kBins; bin += step) {
      near_hits[bin] += carried_hits;
      near_expected[bin] += carried_expected;
      // A busy age, such as that of a system prompt, must not drown its neighbours.
      float say = std::min(1.f, 4 * doubt / (hits[bin] + expected[bin] + 1));
      carried_hits = kNeighbour * (carried_hits + say * hits[bin]);
      carried_expected = kNeighbour * (carried_expected + say * expected[bin]);
    }
  }
  for (int bin = 0; bin < kBins; ++bin)
    hazard[bin] = prior[bin] * (near_hits[bin] + doubt) / (near_expected[bin] + doubt);
  return hazard;
}

// A block must live through its quiet ages to reach its busy ones, so those are averaged.
ReuseModel::Curve ReuseModel::worth_of(const Curve& hazard) {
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
  Curve worth;
  for (int index = 0, bin = 0; index < count; ++index) {
    float level = std::log2(std::max(spans[index].hits / spans[index].time, kLeastHazard));
    for (; bin < spans[index].end; ++bin) worth[bin] = level - kTilt * bin;
  }
  return worth;
}

// The age at which `worth` falls to `price`.
float ReuseModel::age_at(const Curve& worth, float price) {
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

void ReuseModel::fit() {
  Evidence all;
  std::array<Evidence, kRows> rows;
  for (int index : active_) rows[index / kColumns].add(categories_[index].seen);
  for (const Evidence& row : rows) all.add(row);
  // An age that few blocks have reached is taken to be half as good as the one before.
  const float run = returned_squares_ / returned_;
  Curve pooled;
  float guess = 1;
  for (int bin = 0; bin < kBins; ++bin) {
    pooled[bin] = (all.hits[bin] + run) / (all.exposure[bin] + run / guess);
    guess = std::max(pooled[bin] / 2, kLeastHazard);
  }
  pooled_worth_ = worth_of(pooled);
  for (int row = 0; row < kRows; ++row) {
    Curve prior = refine(pooled, rows[row]);
    for (int column = 0; column < kColumns; ++column) {
      Category& category = categories_[row * kColumns + column];
      if (category.active || !column)
        category.worth = worth_of(refine(prior, category.seen));
      else
        category.worth = categories_[row * kColumns].worth;
    }
  }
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
    const float kept = decay(kEvidenceLife, kEpochsPerFit);
    for (int index : active_) {
      Evidence& seen = categories_[index].seen;
      // The floor keeps long-unused categories clear of slow subnormal arithmetic.
      for (float& hits : seen.hits) hits = std::max(hits * kept, kLeastHazard);
      for (float& exposure : seen.exposure) exposure = std::max(exposure * kept, kLeastHazard);
    }
    for (float* sum : {&returns_, &returned_, &returned_squares_}) *sum *= kept;
  }
  trusted_ = informed && lead_ > (trusted_ ? 0 : kConfidence) * std::sqrt(lead_variance_);
  const float kept = decay(kLeadLife, 1);
  lead_ *= kept;
  lead_variance_ *= kept * kept;
  age_cohorts();
}

}  // namespace kvflow
