#include "eviction/forecast.h"

#include <bit>
#include <cstring>
#include <ranges>
#include <utility>

namespace kvflow {
namespace {

// The history has a sighting per block of the tier, within these bounds. A small tier gets more.
constexpr float kAmpleSightings = 1 << 17, kMaxSightings = 1 << 21;
constexpr float kTurnoversRemembered = 32;
constexpr int kMinStrideTokens = 64, kMaxStride = 16;
constexpr float kEpochs = ReuseModel::kEpochsPerTurnover, kMinEpochBlocks = 16;
// A prefix that this many requests have ended their match in is common ground, not a conversation.
constexpr int kPopular = 3;
// On disk, no category outlives LRU's age by more than this factor.
constexpr float kLongestOnDisk = 3;

enum Origin { kSeenBefore, kNewPrompt, kOutput };

// Rows are the origin and how often the conversation has returned; columns, what the request added.
uint8_t category(Origin origin, unsigned returns, unsigned added_blocks) {
  int row = std::min<int>(std::bit_width(returns), ReuseModel::kRows - 2);
  if (returns >= Sighting::kMaxCount) ++row;
  int column = std::min<int>(std::bit_width(added_blocks / 2) / 2, ReuseModel::kColumns - 1);
  return (origin * ReuseModel::kRows + row) * ReuseModel::kColumns + column;
}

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

uint8_t saturate(int count) { return std::min(count, Sighting::kMaxCount); }

float sightings_for(float blocks) {
  return std::min(std::max(blocks, std::min(kTurnoversRemembered * blocks, kAmpleSightings)),
                  kMaxSightings);
}

int landmark_at(int distance, int landmarks) {
  return std::min<int>(std::bit_width(static_cast<unsigned>(std::max(distance, 0))), landmarks - 1);
}

}  // namespace

Forecast::Forecast(int block_tokens, float blocks, uint32_t first_epoch)
    : block_tokens_(block_tokens),
      sized_for_(blocks),
      history_(sightings_for(blocks)),
      skipped_(first_epoch),
      lru_due_(first_epoch + ReuseModel::kEpochsPerTurnover) {
  auto sparse = static_cast<unsigned>(kTurnoversRemembered * blocks / sightings_for(blocks));
  stride_ = std::min<unsigned>(
      std::bit_ceil(std::max<unsigned>(sparse, kMinStrideTokens / block_tokens)), kMaxStride);
  resume_rates_.fill(1);
}

// Checkpoints lie at the same depths in every request, and closer together near its start.
int Forecast::next_depth(int depth) const {
  return depth + std::clamp<int>(std::bit_floor(static_cast<unsigned>(depth)) / 2, 1, stride_);
}

void Forecast::add_checkpoints(const Sequence& sequence, Visit& visit, int blocks) {
  auto& checkpoints = visit.checkpoints;
  int depth = checkpoints.empty() ? 0 : checkpoints.back().depth;
  uint64_t fingerprint =
      depth ? checkpoints.back().fingerprint : std::hash<std::string>{}(sequence.scope);
  for (int next; (next = next_depth(depth)) <= blocks; depth = next) {
    auto length = static_cast<unsigned>(next - depth);
    fingerprint =
        extend(fingerprint,
               Tokens(sequence.tokens).subspan(depth * block_tokens_, length * block_tokens_));
    history_.prefetch(fingerprint);
    Checkpoint& added = checkpoints.emplace_back();
    added.fingerprint = fingerprint;
    added.depth = next;
    added.log_blocks = std::countr_zero(length);
    added.category = visit.output_category;
    added.turn = visit.turn;
  }
}

void Forecast::withdraw(Sighting& sighting, bool hit) {
  sighting.idle = false;
  uint32_t age = sighting.age(model_.now());
  model_.remove(sighting.category, age, sighting.blocks(), hit);
  if (age >= ShadowCache::kReach) return;
  uint32_t used = model_.now() - age;
  duel_.remove(used, used + sighting.keep, sighting.blocks(), hit);
}

// Reports the checkpoints that have returned. Returns the blocks that LRU had lost, or nearly.
int Forecast::recall(Visit& visit) {
  int old_blocks = 0, gap = 0;
  Sighting last{};
  for (Checkpoint& checkpoint : visit.checkpoints) {
    Sighting* seen = history_.find(checkpoint.fingerprint);
    // The history forgets single sightings, so one gap does not end the match.
    if (!seen && ++gap > 2) break;
    if (!seen) continue;
    gap = 0;
    last = *seen;
    visit.known = checkpoint.depth;
    checkpoint.returns = saturate(last.returns + 1);
    checkpoint.turn = last.turn;
    if (!last.idle) continue;
    withdraw(*seen, true);
    if (2 * last.age(model_.now()) >= model_.lru_age()) old_blocks += last.blocks();
    if (!last.returns) passed_[last.landmark] += last.blocks();
  }
  model_.end_request();
  duel_.end_request();
  if (last.tag && last.returns < kPopular) {
    visit.turn = saturate(last.turn + last.returns + 1);
    resumed_[last.landmark] += visit.known;
  }
  return old_blocks;
}

void Forecast::arrive(const Sequence& sequence, Visit& visit, int cached, Room room,
                      float seconds) {
  const int blocks = std::min(sequence.prompt_length, sequence.known()) / block_tokens_;
  visit.checkpoints.reserve(blocks / stride_ + 2 * std::bit_width(unsigned{kMaxStride}));
  add_checkpoints(sequence, visit, blocks);
  int old_blocks = recall(visit);
  const int known = std::min(std::max(visit.known, cached), blocks), added = blocks - known;
  const uint8_t fresh = category(kNewPrompt, visit.turn, added);
  visit.output_category = category(kOutput, visit.turn, added);
  const Checkpoint* next = nullptr;
  for (Checkpoint& checkpoint : visit.checkpoints | std::views::reverse) {
    if (checkpoint.depth > visit.known) {
      checkpoint.category = fresh;
      checkpoint.turn = visit.turn;
      continue;
    }
    if (!checkpoint.returns) {
      checkpoint.returns = next->returns;
      checkpoint.turn = next->turn;
    }
    checkpoint.category = category(kSeenBefore, checkpoint.turn + checkpoint.returns - 1, added);
    next = &checkpoint;
  }
  visit.counted = blocks;
  advance(std::max(old_blocks + added, blocks - cached), room, seconds);
  divide(visit, known, fresh, blocks);
}

void Forecast::divide(Visit& visit, int known, int new_category, int prompt_blocks) const {
  auto& stretches = visit.stretches;
  stretches.reserve(4);
  const float lot = visit.checkpoints.empty()
                        ? 0
                        : (visit.checkpoints.back().fingerprint >> 16 & 0xFFFF) * 0x1p-16f;
  auto stretch = [&](int end, float keep) {
    float behind = duel_.trusts_plan() ? kLongestOnDisk * model_.lru_age() - keep : 0;
    return Stretch{end, keep, std::max(behind, 0.f) * epoch_seconds_};
  };
  // From the tail up, since a block is worth keeping for as long as any below it.
  auto prepend = [&](int end, int category) {
    float keep = model_.keep(category, lot);
    if (stretches.empty() || keep > stretches.back().keep) stretches.push_back(stretch(end, keep));
  };
  if (known < prompt_blocks || !visit.known) prepend(prompt_blocks, new_category);
  for (const Checkpoint& checkpoint : visit.checkpoints | std::views::reverse) {
    if (checkpoint.depth <= visit.known)
      prepend(checkpoint.depth == visit.known ? known : checkpoint.depth, checkpoint.category);
  }
  std::ranges::reverse(stretches);
  float output_keep = std::min(model_.keep(visit.output_category, lot), stretches.back().keep);
  stretches.push_back(stretch(INT32_MAX, output_keep));
}

void Forecast::remember(const Checkpoint& checkpoint, int landmark, float keep) {
  const uint32_t now = model_.now(), tag = History::tag(checkpoint.fingerprint);
  Sighting& place = history_.place(checkpoint.fingerprint, now);
  if (place.idle) withdraw(place, false);
  int returns = checkpoint.returns, epochs = keep;
  if (place.tag == tag) {
    returns = std::max<int>(returns, place.returns);
    epochs = std::max<int>(epochs, place.keep - static_cast<int>(place.age(now)));
  }
  place = {.tag = tag,
           .epoch = now & Sighting::kEpochMask,
           .keep = static_cast<uint16_t>(epochs),
           .category = checkpoint.category,
           .returns = static_cast<uint8_t>(returns),
           .turn = checkpoint.turn,
           .log_blocks = checkpoint.log_blocks,
           .landmark = static_cast<uint8_t>(landmark),
           .idle = true};
  model_.add(checkpoint.category, 1 << checkpoint.log_blocks);
  duel_.add(now, now + epochs, 1 << checkpoint.log_blocks);
}

void Forecast::leave(const Sequence& sequence, Visit& visit, Room room, float seconds) {
  const int blocks = std::min(sequence.committed, sequence.known()) / block_tokens_;
  add_checkpoints(sequence, visit, blocks);
  if (blocks > visit.counted) advance(blocks - std::exchange(visit.counted, blocks), room, seconds);
  duel_.shrink_to(std::max(room.total - room.in_use, 0.f));
  const int prompt_blocks = sequence.prompt_length / block_tokens_;
  for (const Checkpoint& checkpoint : visit.checkpoints) {
    if (checkpoint.depth > blocks) break;
    int landmark = checkpoint.depth == visit.known
                       ? kFork
                       : landmark_at(prompt_blocks - checkpoint.depth, kFork);
    remember(checkpoint, landmark, visit.at(checkpoint.depth - 1).keep);
  }
  model_.end_request();
  duel_.shrink_to(room.total);
}

void Forecast::advance(int blocks, Room room, float seconds) {
  progress_ += std::min(blocks / std::max(room.total / kEpochs, kMinEpochBlocks), kEpochs);
  for (; progress_ >= 1; --progress_) {
    next_epoch(room);
    time_epoch(seconds);
    rate_landmarks(room.total / kEpochs);
  }
}

void Forecast::next_epoch(Room room) {
  in_use_ += (room.in_use - in_use_) / kEpochs;
  model_.next_epoch(std::max(room.total - in_use_, room.total / kEpochs));
  bool trusted = duel_.trusts_plan();
  if (duel_.begin_epoch(model_.now())) model_.doubt();
  lru_due_ = std::max(lru_due_, present() + static_cast<uint32_t>(model_.lru_age()));
  // What a failed plan favoured must not outstay what comes after it.
  if (trusted && !duel_.trusts_plan()) {
    skipped_ += latest_due() - lru_due_;
    lru_due_ = latest_due();
  }
}

void Forecast::time_epoch(float seconds) {
  float elapsed = seconds - std::exchange(epoch_began_, seconds);
  // A quiet night is one long epoch, which says nothing about the next.
  if (model_.now() > kEpochs && epoch_seconds_ > 0)
    elapsed = std::min(elapsed, kEpochs * epoch_seconds_);
  epoch_seconds_ += (elapsed - epoch_seconds_) / std::min<float>(model_.now(), 4 * kEpochs);
}

// Until a landmark has been passed for `doubt` blocks, it is taken to be like the nearer one.
void Forecast::rate_landmarks(float doubt) {
  float prior = 1;
  for (int landmark = 0; landmark < kFork; ++landmark) {
    resume_rates_[landmark] = (resumed_[landmark] + prior * doubt) / (passed_[landmark] + doubt);
    prior = std::min(resume_rates_[landmark], 1.f);
    passed_[landmark] -= passed_[landmark] / (kTurnoversRemembered * kEpochs);
    resumed_[landmark] -= resumed_[landmark] / (kTurnoversRemembered * kEpochs);
  }
}

uint32_t Forecast::due(const Stretch& stretch, int discount) {
  float share = model_.share(discount);
  if (!duel_.trusts_plan()) return lru_due_ - static_cast<uint32_t>(model_.lru_age() * (1 - share));
  uint32_t due = present() + static_cast<uint32_t>(stretch.keep * share);
  latest_due_ = std::max(latest_due_, due);
  return due;
}

float Forecast::resume_rate(int distance) const {
  int nearest = landmark_at(distance, kFork);
  return std::max(resume_rates_[nearest], resume_rates_[std::min(nearest + 1, kFork - 1)]);
}

}  // namespace kvflow
