// Learns how likely each category of block is to return at each age, and so how long to keep it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace kvflow {

// Time is counted in epochs: in each, a fixed share of the tier is replaced.
class ReuseModel {
 public:
  // A category is a family, a row and a column. It borrows evidence along its row and its column.
  static constexpr int kFamilies = 3, kRows = 6, kColumns = 6;
  static constexpr int kCategories = kFamilies * kRows * kColumns;
  static constexpr int kEpochsPerTurnover = 16;
  static constexpr int kDiscounts = 8;
  static constexpr int kHorizon = 384;  // Nothing is learned or planned beyond this age.

  ReuseModel();

  uint32_t now() const { return now_; }
  // Blocks become idle, or stop being so. `end_request` follows the last call for a request.
  void add(int category, int blocks);
  void remove(int category, uint32_t age, int blocks, bool hit);
  void end_request();
  // `room` is how many idle blocks the tier can hold.
  void next_epoch(float room);

  // The traffic has changed, so what was learned counts for less.
  void doubt();

  float lru_age() const { return lru_age_; }
  // The epochs for which to keep a block. `lot` is spread evenly from 0 to 1 across requests.
  float keep(int category, float lot) const;
  // The share of that time which a page deserves if it saves 2^-discount as much work per byte.
  float share(int discount) const { return shares_[discount]; }

 private:
  static constexpr int kBins = 17;
  static constexpr std::array<int, kBins + 1> kEdges{0,  1,  2,  3,  4,  6,   8,   12,  16,
                                                     24, 32, 48, 64, 96, 128, 192, 256, kHorizon};
  using Curve = std::array<float, kBins>;  // By age.

  // Returns by age, and how many were predicted.
  struct Evidence {
    Curve actual{}, expected{};
  };
  struct Worth {
    Curve level{};            // Log2 of the hits per block-epoch that waiting longer can earn.
    uint32_t span_ends = -1;  // Bit i is set if bin i is a sensible one to give up at.
  };
  struct Category {
    Curve hits{}, exposure{};  // Blocks that returned, and block-epochs spent waiting.
    Curve idle{};
    float added = 0, added_squares = 0;
    Worth worth;
    bool active = false;

    // Blocks return in runs, so a run, not a block, is one piece of evidence.
    float run() const { return added_squares / added; }
  };

  static int bin_of(uint32_t age);
  static Worth worth_of(const Curve& hazard);
  static float age_at(const Worth& worth, float price);
  static float blocks_under(const Curve& idle, float age);
  static Curve surprise(const Evidence& seen);
  Curve pooled_hazard() const;
  void count(int category, uint32_t age, int blocks);
  void age_cohorts();
  void fade(float kept);
  void fit();
  void make_plan(float room);

  uint32_t now_ = 0;
  std::vector<Category> categories_;
  std::vector<int> active_;
  std::vector<std::array<int32_t, kCategories>> cohorts_;  // Idle blocks, by epoch of last use.
  Worth pooled_worth_;
  std::array<float, kCategories> plan_;
  std::array<float, kDiscounts> shares_;
  float lru_age_ = kEpochsPerTurnover;

  float returns_ = 0;
  bool request_returned_ = false;
  int run_category_ = 0, run_blocks_ = 0;
};

}  // namespace kvflow
