// Learns how likely each category of block is to return at each age, and so how long to keep it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace kvflow {

// Time is counted in epochs: in each, a fixed share of the tier is replaced.
class ReuseModel {
 public:
  // A category is a row and a column. One with little evidence borrows from its row.
  static constexpr int kRows = 18, kColumns = 6, kCategories = kRows * kColumns;
  static constexpr int kEpochsPerTurnover = 16;
  static constexpr int kDiscounts = 8;

  explicit ReuseModel(uint32_t first_epoch);

  uint32_t now() const { return now_; }
  // Blocks become idle, or stop being so for whatever reason.
  void add(int category, int blocks) { count(category, 0, blocks); }
  void remove(int category, uint32_t age, int blocks) { count(category, age, -blocks); }
  // Idle blocks were asked for. `end_request` follows the last call for a request.
  void hit(int category, uint32_t age, int blocks);
  void end_request();
  // `room` is how many idle blocks the tier can hold.
  void next_epoch(float room);

  // Whether the plan has been beating LRU. If not, every category is kept equally long.
  bool trusted() const { return trusted_; }
  float lru_age() const { return lru_age_; }
  // The epochs for which to keep a block.
  float keep(int category) const { return trusted_ ? plan_[category] : lru_age_; }
  // The share of that time which a page deserves if it saves 2^-discount as much work per byte.
  float share(int discount) const { return shares_[discount]; }

 private:
  static constexpr int kBins = 17, kHorizon = 384;
  static constexpr std::array<int, kBins + 1> kEdges{0,  1,  2,  3,  4,  6,   8,   12,  16,
                                                     24, 32, 48, 64, 96, 128, 192, 256, kHorizon};
  using Curve = std::array<float, kBins>;  // By age.

  struct Evidence {
    Curve hits{}, exposure{};  // Blocks that returned, and block-epochs spent waiting.
    void add(const Evidence& other);
  };
  struct Category {
    Evidence seen;
    Curve idle{};
    Curve worth{};  // Log2 of the hits per block-epoch that keeping it longer can earn.
    bool active = false;
  };

  static int bin_of(uint32_t age);
  static Curve worth_of(const Curve& hazard);
  static float age_at(const Curve& worth, float price);
  static float blocks_under(const Curve& idle, float age);
  Curve refine(const Curve& prior, const Evidence& seen) const;
  void count(int category, uint32_t age, int blocks);
  void age_cohorts();
  void fit();
  void make_plan(float room);

  uint32_t now_;
  std::vector<Category> categories_;
  std::vector<int> active_;
  std::vector<std::array<int32_t, kCategories>> cohorts_;  // Idle blocks, by epoch of last use.
  Curve pooled_worth_{};
  std::array<float, kCategories> plan_;
  std::array<float, kDiscounts> shares_;
  float lru_age_ = kEpochsPerTurnover;

  // Blocks come back in runs, so a run, not a block, is one piece of evidence.
  float request_hits_ = 0, returns_ = 0, returned_ = 0, returned_squares_ = 0;
  // The blocks that the plan would have had and LRU not, less the reverse.
  float request_lead_ = 0, lead_ = 0, lead_variance_ = 0;
  bool trusted_ = false;
};

}  // namespace kvflow
