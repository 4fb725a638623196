#include "eviction/return_model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace kvflow {
namespace {

constexpr float kFirstChance = 1.f / 64;  // Of a return within any one bin.
// The next are counted in returns. A factor moves halfway from 1 on as many as its prior.
constexpr float kBroadPrior = 2, kCellPrior = 4, kTraitPrior = 8;
constexpr float kMemory = 128, kRecentMemory = 16;
constexpr float kLeastReturns = 8, kHalfConfident = 32;
// Recent returns this many times more or fewer than predicted mean other traffic.
constexpr float kSurprise = 2.5f;
constexpr int kSharedGrowth = ReturnModel::kGrowths - 1;

}  // namespace

Traits Traits::of(Origin origin, unsigned turns, float rhythm, unsigned added) {
  int octave = std::clamp<int>(rhythm + 0.5f, 1, ReturnModel::kRhythms - 1);
  int growth = (turns > 0) * 8 + std::min<int>(std::bit_width(added) / 2, 7);
  return {
      static_cast<uint8_t>(turns ? octave : 0),
      static_cast<uint8_t>(static_cast<int>(origin) * 6 + std::min<int>(std::bit_width(turns), 5)),
      static_cast<uint8_t>(origin == Origin::kShared ? kSharedGrowth : growth)};
}

ReturnModel::ReturnModel() {
  rate(0);
  chances_.fill(chances_[0]);
  worths_.fill(worths_[0]);
  bins_ = 1;
}

void ReturnModel::Tally::absorb(Tally more, float memory, float scale) {
  float kept = 1 / (1 + (more.returned + more.predicted) / (2 * memory));
  returned = returned * kept + more.returned;
  predicted = predicted * kept + more.predicted / scale;
  if (returned < 0x1p-20f) returned = 0;  // Subnormal arithmetic is slow.
}

void ReturnModel::observe(Traits traits, int bin, float returned, float exposed) {
  Factor &past = pasts_[traits.past], &growth = growths_[traits.growth];
  Tally tally{returned, exposed * chances_[traits.rhythm][bin] * past.value * growth.value};
  for (Factor* factor : {&cells_[traits.rhythm][bin], &past, &growth}) factor->fresh.add(tally);
  // A system prompt returns whatever else changes, and would hide the change.
  if (traits.growth != kSharedGrowth) fresh_.add(tally);
  fresh_exposure_[bin].add({returned, exposed});
  observed_rhythms_ |= 1u << traits.rhythm;
  bins_ = std::max(bins_, bin + 1);
}

// Each age borrows evidence from those beside it.
void ReturnModel::fit_curve(std::span<Factor> factors, float prior, int end) {
  const int size = std::ssize(factors);
  for (int at = 0; at < end; ++at)
    factors[at].seen.absorb(std::exchange(factors[at].fresh, {}), kMemory, factors[at].value);
  for (int at = 0; at < std::min(end + 2, size); ++at) {
    Tally sum{prior, prior};
    for (int near = std::max(at - 2, 0); near < std::min(at + 3, size); ++near) {
      float weight = 1.f / (1 << std::abs(near - at));
      sum.add({weight * factors[near].seen.returned, weight * factors[near].seen.predicted});
    }
    factors[at].value = sum.returned / sum.predicted;
  }
}

void ReturnModel::fit_each(std::span<Factor> factors) {
  for (Factor& factor : factors) {
    if (!factor.fresh.predicted) continue;
    factor.seen.absorb(std::exchange(factor.fresh, {}), kMemory, factor.value);
    factor.value = (factor.seen.returned + kTraitPrior) / (factor.seen.predicted + kTraitPrior);
    factor.log = std::log2(factor.value);
  }
}

// A block must live through its quiet ages to reach its busy ones, so its worth is that of the best
// time to give up at: the Gittins index.
float ReturnModel::worth_from(const Curve& chances, int bin) {
  float hits = 0, time = 0, waiting = 1, best = 0;
  // It ends once even the return of all that still wait could not make a later time better.
  for (int later = bin; later < kBins && hits + waiting > best * time; ++later) {
    float chance = std::min(chances[later], 1.f);
    hits += waiting * chance;
    time += waiting * (1 - chance / 2) * (kEdges[later + 1] - kEdges[later]);
    waiting *= 1 - chance;
    best = std::max(best, hits / time);
  }
  return std::log2(best);
}

void ReturnModel::rate(int rhythm) {
  Curve& chances = chances_[rhythm];
  const int rated = std::min(bins_ + 1, kBins);
  for (int bin = 0; bin < kBins; ++bin) {
    float chance = kFirstChance * ages_[bin].value * cells_[rhythm][bin].value;
    chances[bin] = std::max(rhythm ? chance * beats_[beat(rhythm, bin)].value : chance, 0x1p-30f);
  }
  for (int bin = 0; bin < rated; ++bin) worths_[rhythm][bin] = worth_from(chances, bin);
}

bool ReturnModel::fit() {
  auto observed = [&](int rhythm) { return observed_rhythms_ >> rhythm & 1; };
  for (int rhythm = 0; rhythm < kRhythms; ++rhythm) {
    if (!observed(rhythm)) continue;
    for (int bin = 0; bin < bins_; ++bin) {
      ages_[bin].fresh.add(cells_[rhythm][bin].fresh);
      if (rhythm) beats_[beat(rhythm, bin)].fresh.add(cells_[rhythm][bin].fresh);
    }
    fit_curve(cells_[rhythm], kCellPrior, bins_);
  }
  fit_curve(ages_, kBroadPrior, bins_);
  fit_curve(beats_, kBroadPrior, kBins + bins_);
  fit_each(pasts_);
  fit_each(growths_);
  for (int rhythm = 0; rhythm < kRhythms; ++rhythm) {
    if (observed(rhythm)) rate(rhythm);
  }
  for (int bin = 0; bin < bins_; ++bin)
    exposure_[bin].absorb(std::exchange(fresh_exposure_[bin], {}), kMemory / kFirstChance);
  observed_rhythms_ = 0;

  returns_ += fresh_.returned;
  confidence_ = returns_ < kLeastReturns ? 0 : 1 - std::exp2(-returns_ / kHalfConfident);
  recent_.absorb(std::exchange(fresh_, {}), kRecentMemory);
  auto [fewer, more] = std::minmax(recent_.returned, recent_.predicted);
  return returns_ < kMemory || more + kCellPrior < kSurprise * (fewer + kCellPrior);
}

float ReturnModel::mean_worth(int bin) const {
  Curve chances;
  std::ranges::transform(exposure_, chances.begin(), [](const Tally& seen) {
    return (seen.returned + kFirstChance) / (seen.predicted + 1);
  });
  return worth_from(chances, bin);
}

}  // namespace kvflow
