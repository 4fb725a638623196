// A fixed-size memory of prefixes, cached or not. It only steers eviction, so a collision of
// fingerprints can cost a hit but never serve wrong bytes.
#pragma once

#include "index/types.h"

namespace kvflow {

// What is remembered of one prefix.
struct Sighting {
  static constexpr int kMaxCount = 15;
  static constexpr uint32_t kEpochMask = 0xFFFF;

  uint64_t tag : 16;  // 0 in an empty place.
  uint64_t epoch : 16;
  uint64_t keep : 9;  // The epochs for which the plan keeps it.
  uint64_t category : 7;
  uint64_t returns : 4;     // How often it has been asked for again.
  uint64_t turn : 4;        // How often its conversation had returned when it first appeared.
  uint64_t log_blocks : 3;  // It stands for this many blocks before its end.
  uint64_t landmark : 4;    // Where in its request it lay.
  uint64_t idle : 1;        // It is counted in the ReuseModel.

  int blocks() const { return 1 << log_blocks; }
  uint32_t age(uint32_t now) const { return (now - static_cast<uint32_t>(epoch)) & kEpochMask; }
};

class History {
 public:
  explicit History(size_t sightings) : sets_(sightings / kWays + 1) {}

  static uint32_t tag(uint64_t fingerprint) { return std::max<uint32_t>(1, fingerprint & 0xFFFF); }
  void prefetch(uint64_t fingerprint) { __builtin_prefetch(&set(fingerprint)); }

  Sighting* find(uint64_t fingerprint) {
    for (Sighting& sighting : set(fingerprint).ways) {
      if (sighting.tag == tag(fingerprint)) return &sighting;
    }
    return nullptr;
  }

  // The fingerprint's own place, or else the one that it should take over.
  Sighting& place(uint64_t fingerprint, uint32_t now) {
    auto& ways = set(fingerprint).ways;
    Sighting* oldest = ways;
    for (Sighting& sighting : ways) {
      if (sighting.tag == tag(fingerprint) || !sighting.tag) return sighting;
      oldest = sighting.age(now) > oldest->age(now) ? &sighting : oldest;
    }
    return *oldest;
  }

 private:
  static constexpr int kWays = 4;
  struct alignas(kWays * sizeof(Sighting)) Set {
    Sighting ways[kWays];
  };

  Set& set(uint64_t fingerprint) { return sets_[(fingerprint >> 32) * sets_.size() >> 32]; }

  std::vector<Set> sets_;
};

}  // namespace kvflow
