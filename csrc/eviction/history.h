// Remembers the runs of blocks that recent requests used, cached or not, and sees them return.
// It only steers eviction, so a collision of fingerprints can cost a hit but never serve wrong
// bytes.
#pragma once

#include <deque>
#include <functional>

#include "eviction/return_model.h"
#include "pages/sequence.h"

namespace kvflow {

using RunId = uint32_t;  // It wraps around.

// Consecutive blocks of one request that have the same past.
struct Run {
  int begin, end;  // `begin` moves on as its blocks return.
  int prompt_end;  // Of its request.
  uint32_t time;   // When its request left.
  float rhythm;    // A running mean of log2 of the gaps between its uses.
  float weight;    // Of each block, as evidence.
  Traits traits;
  uint8_t turns, bin;
};

// One request, from its arrival on.
struct Visit {
  struct Checkpoint {
    uint64_t fingerprint;
    int depth;
  };
  std::vector<Checkpoint> checkpoints;
  std::vector<Run> runs;  // Head first. The last is its output, and has no end yet.
  uint32_t arrived_at;
};

class History {
 public:
  explicit History(int block_tokens) : block_tokens_(block_tokens) {}

  // Sizes its memory for a cache of this many blocks.
  void serve(float blocks);
  void arrive(const Sequence& sequence, Visit& visit);
  // Adds the request's runs, tail first.
  void leave(const Sequence& sequence, Visit& visit);
  // Moves the clock on by a request. Calls `aged` for each run that reaches a new bin of age.
  void tick(const std::function<void(RunId)>& aged);
  bool overflows() const { return runs_.size() > most_runs_; }
  void forget_oldest() { runs_.pop_front(), ++first_; }

  RunId first() const { return first_; }
  RunId end() const { return first_ + runs_.size(); }
  bool has(RunId id) const { return id - first_ < runs_.size(); }
  const Run& operator[](RunId id) const { return runs_[id - first_]; }
  const ReturnModel& model() const { return model_; }
  // Whether it belongs to the present traffic, and is young enough for the model.
  bool current(const Run& run) const {
    return now_ - run.time <= requests_ && run.bin < ReturnModel::kBins;
  }
  uint64_t requests() const { return requests_; }  // Since the traffic last changed.
  float mean_new_blocks() const { return mean_new_blocks_; }

 private:
  struct Sighting {
    uint32_t tag;  // 0 in an empty place.
    RunId run;
  };
  struct alignas(32) Set {
    Sighting ways[4];
  };

  int next_depth(int depth) const;
  void add_checkpoints(const Sequence& sequence, Visit& visit, int blocks);
  Set& set(uint64_t fingerprint) { return sets_[(fingerprint >> 32) * sets_.size() >> 32]; }
  Sighting& place(uint64_t fingerprint);
  // Reports the blocks before `end` that have returned, and visits each run with its match's end.
  void recall(const Visit& visit, int end, int cached, auto&& found);
  void observe(const Run& run, float returned, float exposed);

  const int block_tokens_;
  ReturnModel model_;
  std::vector<Set> sets_;
  std::deque<Run> runs_;
  size_t most_runs_ = 0;
  RunId first_ = 0;
  std::array<RunId, ReturnModel::kBins> oldest_in_bin_{};
  uint32_t now_ = 0;
  uint64_t requests_ = 0;
  float mean_blocks_ = 0, mean_new_blocks_ = 0;
};

}  // namespace kvflow
