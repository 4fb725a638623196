#include "eviction/history.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <ranges>
#include <utility>

namespace kvflow {
namespace {

constexpr int kLeastStrideTokens = 64, kCheckpointsPerOctave = 8;
constexpr float kLatestGap = 0.3f;  // Its share in a rhythm.
constexpr int kRequestsPerFit = 16, kRequestsAveraged = 64;

uint64_t mix(uint64_t a, uint64_t b) {
  auto product = static_cast<__uint128_t>(a ^ 0x9E3779B97F4A7C15) * (b ^ 0xD6E8FEB86659FD93);
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// Fletcher's sums, in vectors: any changed token shows, at the speed of reading them.
uint64_t extend(uint64_t fingerprint, Tokens tokens) {
  using Lanes = uint64_t __attribute__((vector_size(16)));
  Lanes sums{}, weighted{};
  size_t done = 0;
#pragma GCC unroll 4
  for (; done + 4 <= tokens.size(); done += 4) {
    Lanes four;
    std::memcpy(&four, tokens.data() + done, sizeof four);
    weighted += sums += four;
  }
  for (Token token : tokens.subspan(done)) fingerprint = mix(fingerprint, token);
  return mix(fingerprint + mix(sums[0], weighted[0]), mix(sums[1], weighted[1]));
}

uint32_t tag_of(uint64_t fingerprint) { return static_cast<uint32_t>(fingerprint) | 1; }

}  // namespace

// A checkpoint for each block, and a run for every four. A small cache gets more.
void History::serve(float blocks) {
  most_runs_ = std::clamp(blocks / 4, 0x1p14f, 0x1p20f);
  size_t sets = std::clamp(blocks, std::min(64 * blocks, 0x1p17f), 0x1p21f) / 4 + 1;
  if (sets > 2 * sets_.size()) sets_.assign(sets, {});
}

// Checkpoints lie at the same depths in every request, and further apart as it goes on.
int History::next_depth(int depth) const {
  int least = std::max(1, std::min(depth / 2, kLeastStrideTokens / block_tokens_));
  return depth + std::max<int>(least, std::bit_floor<unsigned>(depth) / kCheckpointsPerOctave);
}

void History::add_checkpoints(const Sequence& sequence, Visit& visit, int blocks) {
  auto [fingerprint, depth] = visit.checkpoints.empty()
                                  ? Visit::Checkpoint{std::hash<std::string>{}(sequence.scope), 0}
                                  : visit.checkpoints.back();
  for (int next; (next = next_depth(depth)) <= blocks; depth = next) {
    Tokens tokens = Tokens(sequence.tokens).first(next * block_tokens_);
    fingerprint = extend(fingerprint, tokens.subspan(depth * block_tokens_));
    __builtin_prefetch(&set(fingerprint));
    visit.checkpoints.push_back({fingerprint, next});
  }
}

// The fingerprint's own place, or else the one that it should take over.
History::Sighting& History::place(uint64_t fingerprint) {
  auto& ways = set(fingerprint).ways;
  const RunId newest = end();
  Sighting* oldest = ways;
  for (Sighting& sighting : ways) {
    if (sighting.tag == tag_of(fingerprint) || !sighting.tag) return sighting;
    if (newest - sighting.run > newest - oldest->run) oldest = &sighting;
  }
  return *oldest;
}

void History::observe(const Run& run, float returned, float exposed) {
  if (current(run))
    model_.observe(run.traits, run.bin, returned * run.weight, exposed * run.weight);
}

void History::recall(const Visit& visit, int end, int cached, auto&& found) {
  RunId id = 0;
  int depth = 0;
  auto report = [&](int known) {
    if (!depth) return;
    Run& run = runs_[id - first_];
    int reached = std::min({next_depth(depth) > run.end ? run.end : known, run.end, end});
    if (reached > run.begin) {
      observe(run, reached - run.begin, (reached - run.begin) / 2.f);
      run.begin = reached;
    }
    found(run, reached);
  };
  for (auto [fingerprint, at] : visit.checkpoints) {
    if (at > end) break;
    const Sighting& seen = place(fingerprint);
    if (seen.tag != tag_of(fingerprint) || !has(seen.run)) continue;
    if (seen.run != id) report(depth);
    id = seen.run, depth = at;
  }
  report(std::max(depth, cached));
}

void History::arrive(const Sequence& sequence, Visit& visit) {
  const int blocks = std::min(sequence.prompt_length, sequence.known()) / block_tokens_;
  auto& runs = visit.runs;
  visit.arrived_at = now_;
  visit.checkpoints.reserve(kCheckpointsPerOctave * std::bit_width<unsigned>(blocks));
  runs.reserve(4);
  add_checkpoints(sequence, visit, blocks);

  int known = 0;
  recall(visit, blocks, sequence.shared / block_tokens_, [&](const Run& before, int reached) {
    if (reached <= known) return;
    Run run = before;
    float gap = std::log2(static_cast<float>(now_ - before.time));
    run.rhythm = before.turns ? std::lerp(before.rhythm, gap, kLatestGap) : gap;
    run.turns = std::min(before.turns + 1, UINT8_MAX);
    run.begin = std::exchange(known, reached);
    if (runs.empty() || runs.back().time != run.time) {
      runs.push_back(run);
    } else if (reached - run.begin >= run.begin - runs.back().begin) {
      run.begin = runs.back().begin;  // One request's runs merge, and the longer one's past stays.
      runs.back() = run;
    }
    runs.back().end = reached;
  });

  // A request continues the one whose prompt it mostly repeats, and its new blocks share that past.
  const bool continues = !runs.empty() && 2 * known >= runs.back().prompt_end;
  Run added = continues ? runs.back() : Run{};
  auto classify = [&](Run& run, Origin origin) {
    run.traits = Traits::of(origin, run.turns, run.rhythm, blocks - known);
  };
  for (Run& run : runs) classify(run, Origin::kShared);
  if (continues) classify(runs.back(), Origin::kContinued);
  for (auto [origin, end] : {std::pair{Origin::kPrompt, blocks}, {Origin::kOutput, INT32_MAX}}) {
    added.begin = runs.empty() ? 0 : runs.back().end, added.end = end;
    classify(added, origin);
    if (added.begin < end) runs.push_back(added);
  }
  float share = 1.f / std::min<uint64_t>(requests_ + 1, kRequestsAveraged);
  mean_blocks_ = std::lerp(mean_blocks_, static_cast<float>(blocks), share);
  mean_new_blocks_ = std::lerp(mean_new_blocks_, static_cast<float>(blocks - known), share);
}

void History::leave(const Sequence& sequence, Visit& visit) {
  const int blocks = std::min(sequence.committed, sequence.known()) / block_tokens_;
  add_checkpoints(sequence, visit, blocks);
  // What others left while it ran was in use all along.
  if (now_ != visit.arrived_at) recall(visit, blocks, 0, [](const Run&, int) {});

  auto checkpoint = visit.checkpoints.rbegin();
  const auto none = visit.checkpoints.rend();
  while (checkpoint != none && checkpoint->depth > blocks) ++checkpoint;
  int run_end = blocks;
  for (Run run : visit.runs | std::views::reverse) {
    // A run with no checkpoint could not be seen to return, so it joins the one before it.
    if (run.begin && (checkpoint == none || checkpoint->depth <= run.begin)) continue;
    for (; checkpoint != none && checkpoint->depth > run.begin; ++checkpoint)
      place(checkpoint->fingerprint) = {tag_of(checkpoint->fingerprint), end()};
    run.end = std::exchange(run_end, run.begin);
    run.prompt_end = sequence.prompt_length / block_tokens_;
    run.time = now_, run.bin = 0;
    // A long run matters more than a short one, but is still only one event.
    run.weight = 1 / std::sqrt(std::max(run.end - run.begin, 1) * (mean_blocks_ + 1));
    observe(runs_.emplace_back(run), 0, (run.end - run.begin) / 2.f);
  }
}

// A run is counted as exposed half on entering a bin and half on leaving it.
void History::tick(const std::function<void(RunId)>& aged) {
  ++now_, ++requests_;
  if (now_ % kRequestsPerFit == 0 && !model_.fit()) model_ = {}, requests_ = 0;
  const uint32_t oldest_age = now_ - runs_.front().time;
  for (int bin = 0; bin < ReturnModel::kBins; ++bin) {
    RunId& id = oldest_in_bin_[bin];
    if (id - first_ > runs_.size()) id = first_;
    if (oldest_age <= ReturnModel::kEdges[bin + 1]) continue;
    for (auto run = runs_.begin() + (id - first_);
         run != runs_.end() && now_ - run->time > ReturnModel::kEdges[bin + 1]; ++run, ++id) {
      float half = (run->end - run->begin) / 2.f;
      if (half) observe(*run, 0, half);
      run->bin = bin + 1;
      if (half) observe(*run, 0, half);
      aged(id);
    }
  }
}

}  // namespace kvflow
