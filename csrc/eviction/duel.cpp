#include "eviction/duel.h"

#include <cmath>
#include <utility>

namespace kvflow {
namespace {

// Half-lives, in epochs.
constexpr float kLastingLife = 64, kRecentLife = 8;
// The leads, in standard deviations, that bring the plan into force and that throw it out at once.
// The first is tested at every epoch, so a lower bar would sooner or later be met by luck.
constexpr float kConfidence = 4, kAlarm = -3;

}  // namespace

void ShadowCache::add(uint32_t due, int blocks) {
  cohort(due).blocks += blocks;
  cohort(due).held += blocks;
  held_ += blocks;
  earliest_ = std::min(earliest_, due);
}

float ShadowCache::remove(uint32_t due, int blocks) {
  Cohort& from = cohort(due);
  float held = from.blocks > blocks ? from.held * blocks / from.blocks : from.held;
  from = {std::max(from.blocks - blocks, 0.f), from.held - held};
  held_ -= held;
  return held;
}

void ShadowCache::shrink_to(float room) {
  for (size_t tried = 0; held_ > room && tried < cohorts_.size(); ++tried, ++earliest_) {
    float& held = cohort(earliest_).held;
    float evicted = std::min<float>(held, held_ - room);
    held_ -= evicted;
    if ((held -= evicted) > 0) return;
    if (held_ <= room) return;
  }
}

void ShadowCache::begin_epoch(uint32_t now) {
  cohort(now + kReach) = {};
  if (now > kReach) earliest_ = std::max(earliest_, now - kReach + 1);
  // Counting afresh keeps rounding errors from adding up.
  held_ = 0;
  for (const Cohort& counted : cohorts_) held_ += counted.held;
}

bool Duel::Lead::above(float deviations) const {
  return blocks > deviations * std::sqrt(variance + 1);
}

void Duel::Lead::fade(float half_life) {
  float kept = std::exp2(-1 / half_life);
  blocks *= kept;
  variance *= kept * kept;
}

void Duel::end_request() {
  float blocks = std::exchange(request_lead_, 0);
  for (Lead* lead : {&lasting_, &recent_}) {
    lead->blocks += blocks;
    lead->variance += blocks * blocks;
  }
}

bool Duel::begin_epoch(uint32_t now) {
  lru_.begin_epoch(now);
  plan_.begin_epoch(now);
  bool alarm = !recent_.above(kAlarm);
  if (alarm) lasting_ = recent_;
  trusts_plan_ = lasting_.above(trusts_plan_ ? 0 : kConfidence);
  lasting_.fade(kLastingLife);
  recent_.fade(kRecentLife);
  return alarm;
}

}  // namespace kvflow
