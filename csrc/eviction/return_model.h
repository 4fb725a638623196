// Learns how likely a run of blocks is to return at each age, and so what keeping it is worth.
//
// The chance of a return is a product of factors: one for the age, one for the age as a multiple of
// the run's rhythm, one for the two together, one for its past and one for its request's growth.
// Each factor is the returns seen over the returns that the other factors predicted. All start at
// 1, where a younger run is always worth more: knowing nothing, this is LRU.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace kvflow {

enum class Origin : uint8_t {
  kContinued,  // From the request that this one continues.
  kShared,     // Seen before, in a request that went another way.
  kPrompt,
  kOutput,
};

// What a run of blocks is judged by.
struct Traits {
  // `rhythm` is log2 of its usual gap. `added` is the blocks that were new in its request's prompt.
  static Traits of(Origin origin, unsigned turns, float rhythm, unsigned added);

  uint8_t rhythm, past, growth;
};

class ReturnModel {
 public:
  // Ages are counted in requests, and binned by half octaves.
  static constexpr int kBins = 40;
  static constexpr auto kEdges = [] {
    std::array<uint32_t, kBins + 1> edges{0, 2};
    for (int bin = 2; bin <= kBins; ++bin)
      edges[bin] = bin % 2 ? 1u << (bin + 1) / 2 : 1.4142 * (1u << bin / 2) + 0.5;
    return edges;
  }();
  static constexpr int kRhythms = kBins / 2 + 1, kPasts = 4 * 6, kGrowths = 2 * 8 + 1;

  ReturnModel();

  // `exposed` is the run's weight, times the share of the bin that it waited through.
  void observe(Traits traits, int bin, float returned, float exposed);
  // Folds in what was observed. False if it is so far from the predictions that the traffic must
  // have changed; the model is then of no more use.
  bool fit();

  // Log2 of the hits that a block can earn for each request that it is kept through.
  float worth(Traits traits, int bin) const {
    return worths_[traits.rhythm][bin] + pasts_[traits.past].log + growths_[traits.growth].log;
  }
  float mean_worth(int bin) const;
  // From 0 towards 1, as returns are seen.
  float confidence() const { return confidence_; }

 private:
  struct Tally {
    float returned = 0, predicted = 0;
    void add(Tally more) { returned += more.returned, predicted += more.predicted; }
    // Older evidence fades as new comes, so that about `memory` returns count.
    void absorb(Tally more, float memory, float scale = 1);
  };
  struct Factor {
    Tally fresh, seen;
    float value = 1, log = 0;
  };
  using Curve = std::array<float, kBins>;

  static void fit_curve(std::span<Factor> factors, float prior, int end);
  static void fit_each(std::span<Factor> factors);
  // The place of an age, relative to a rhythm.
  static int beat(int rhythm, int bin) { return kBins + bin + 1 - 2 * rhythm; }
  static float worth_from(const Curve& chances, int bin);
  void rate(int rhythm);

  std::array<Factor, kBins> ages_;
  std::array<Factor, 2 * kBins> beats_;
  std::array<std::array<Factor, kBins>, kRhythms> cells_;
  std::array<Factor, kPasts> pasts_;
  std::array<Factor, kGrowths> growths_;
  std::array<Curve, kRhythms> chances_, worths_;
  std::array<Tally, kBins> fresh_exposure_, exposure_;  // Here `predicted` is the weight exposed.
  Tally fresh_, recent_;
  uint32_t observed_rhythms_ = 0;  // A bit for each, since the last fit.
  int bins_ = kBins;               // Those that anything has reached.
  float returns_ = 0, confidence_ = 0;
};

}  // namespace kvflow
