// The books of a tier whose pages are known by key, for an engine that keeps its own prefix tree.
#pragma once

#include <cstring>
#include <optional>
#include <set>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "eviction/adaptive.h"

namespace kvflow::keyed {

using Keys = std::span<const Key>;
using Slots = std::span<const Slot>;
using Ranks = std::span<const uint64_t>;

// Keys are SHA-256 values, so any eight bytes will do.
struct ShortKey {
  uint64_t operator()(const Key& key) const noexcept {
    uint64_t start;
    std::memcpy(&start, key.data(), sizeof start);
    return start;
  }
};

// A page's key, given how many of the engine's block hashes it covers. See docs/formats.md.
std::vector<Key> page_keys(const Key& root, Keys hashes, std::span<const int32_t> groups,
                           std::span<const int32_t> depths);

// Equal slots. Of those that no transfer holds, kept pages are evicted last, and otherwise the
// lowest grade goes first, and within it the lowest rank.
class KeyedPool {
 public:
  static constexpr Slot kFilling = -2;

  // Without `adaptive`, all pages have one grade.
  KeyedPool(int slots, int block_tokens, int pages_per_block, bool adaptive);

  // Each key's slot, or kNoSlot, or kFilling.
  std::vector<Slot> find(Keys keys) const;
  // A held slot for each new key, or kNoSlot. Only if `forced` does a page evict one that outranks
  // it.
  std::vector<Slot> claim(Keys keys, Ranks ranks, bool forced);
  // Ends the filling of claimed slots, which stay held.
  void publish(Slots slots, bool filled);
  void hold(Slots slots);
  void release(Slots slots);
  // A running request uses these pages. They have the highest grade until it leaves.
  void raise(Keys keys, Ranks ranks);
  // `keys` are by block, and cover `tokens`.
  void leave(Keys keys, TokenList tokens, int prompt_length);
  // Counts the reasons to keep each key, whether or not it is here.
  void keep(Keys keys, int change);
  // A slot that is held stays so, and is then free.
  void clear();
  std::vector<Key> take_evicted() { return std::exchange(evicted_, {}); }
  int pages() const { return static_cast<int>(slots_.size()); }
  int held() const { return static_cast<int>(entries_.size() - free_.size() - idle_.size()); }

 private:
  struct Entry {
    Key key{};
    uint64_t rank = 0;
    int holds = 0, grade = kGrades;
    RunId run = 0;  // Unless it has the highest grade.
    bool named = false, filling = false, kept = false;
  };
  using Place = std::tuple<bool, int, uint64_t, Slot>;

  Place place(Slot slot) const {
    const Entry& entry = entries_[slot];
    return {entry.kept, entry.grade, entry.rank, slot};
  }
  Slot take_slot(uint64_t rank, bool forced, bool spare_kept);
  void reorder(Slot slot, auto change);
  void reorder(const Key& key, auto change);
  void regrade(RunId run, int grade);
  void check_slots(Slots slots, bool held) const;

  std::vector<Entry> entries_;
  std::vector<Slot> free_;
  std::set<Place> idle_;
  std::unordered_map<Key, Slot, ShortKey> slots_;
  std::unordered_map<Key, int, ShortKey> kept_;
  std::vector<Key> evicted_;
  const int pages_per_block_;
  std::optional<History> history_;
  std::deque<std::vector<Slot>> members_;  // Of each run in the history. Some have since left it.
};

// Which keys a store may have. It keeps 64 bits of each, so the store has the last word.
using KeySet = std::unordered_set<uint64_t>;

}  // namespace kvflow::keyed
