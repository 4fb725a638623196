#include "keyed/keyed_pool.h"

#include "index/sha256.h"

namespace kvflow::keyed {

std::vector<Key> page_keys(const Key& root, Keys hashes, std::span<const int32_t> groups,
                           std::span<const int32_t> depths) {
  std::vector<Key> blocks{root}, keys;
  keys.reserve(depths.size());
  for (size_t page = 0; page < depths.size(); ++page) {
    const int32_t depth = depths[page];
    if (depth < 1 || depth > std::ssize(hashes)) throw InvalidArgument("a page has no block hash");
    while (std::ssize(blocks) <= depth) {
      std::array<uint32_t, 8> words;
      std::memcpy(words.data(), hashes[blocks.size() - 1].data(), sizeof words);
      for (uint32_t& word : words) word >>= 1;
      blocks.push_back(chain(blocks.back(), words.data(), sizeof words));
    }
    keys.push_back(chain(blocks[depth], &groups[page], sizeof(int32_t)));
  }
  return keys;
}

KeyedPool::KeyedPool(int slots, int block_tokens, int pages_per_block, bool adaptive)
    : entries_(std::max(slots, 0)), pages_per_block_(pages_per_block) {
  if (adaptive) history_.emplace(block_tokens).serve(slots / pages_per_block);
  for (Slot slot = slots; slot-- > 0;) free_.push_back(slot);
}

std::vector<Slot> KeyedPool::find(Keys keys) const {
  std::vector<Slot> slots;
  slots.reserve(keys.size());
  for (const Key& key : keys) {
    const auto found = slots_.find(key);
    if (found == slots_.end())
      slots.push_back(kNoSlot);
    else
      slots.push_back(entries_[found->second].filling ? kFilling : found->second);
  }
  return slots;
}

Slot KeyedPool::take_slot(uint64_t rank, bool forced, bool spare_kept) {
  if (!free_.empty()) {
    const Slot slot = free_.back();
    free_.pop_back();
    return slot;
  }
  if (idle_.empty()) return kNoSlot;
  const auto [kept, grade, lowest, slot] = *idle_.begin();
  if ((kept && spare_kept) || (grade == kGrades && lowest > rank && !forced)) return kNoSlot;
  idle_.erase(idle_.begin());
  slots_.erase(entries_[slot].key);
  evicted_.push_back(entries_[slot].key);
  return slot;
}

std::vector<Slot> KeyedPool::claim(Keys keys, Ranks ranks, bool forced) {
  std::vector<Slot> slots(keys.size(), kNoSlot);
  const bool room_will_come = held() > 0;
  for (size_t page = 0; page < keys.size(); ++page) {
    const Key& key = keys[page];
    if (slots_.contains(key) ||
        (slots[page] = take_slot(ranks[page], forced, room_will_come)) == kNoSlot)
      continue;
    entries_[slots[page]] = {key, ranks[page], 1, kGrades, 0, true, true, kept_.contains(key)};
    slots_.emplace(key, slots[page]);
  }
  return slots;
}

void KeyedPool::check_slots(Slots slots, bool held) const {
  for (Slot slot : slots) {
    if (slot < 0 || slot >= std::ssize(entries_) ||
        !(entries_[slot].holds || (entries_[slot].named && !held)))
      throw InvalidArgument("that slot is not in use");
  }
}

void KeyedPool::publish(Slots slots, bool filled) {
  check_slots(slots, true);
  for (Slot slot : slots) {
    Entry& entry = entries_[slot];
    entry.filling = false;
    if (!filled && std::exchange(entry.named, false)) slots_.erase(entry.key);
  }
}

void KeyedPool::hold(Slots slots) {
  check_slots(slots, false);
  for (Slot slot : slots) {
    if (!entries_[slot].holds++) idle_.erase(place(slot));
  }
}

void KeyedPool::release(Slots slots) {
  check_slots(slots, true);
  for (Slot slot : slots) {
    if (--entries_[slot].holds) continue;
    if (entries_[slot].named)
      idle_.insert(place(slot));
    else
      free_.push_back(slot);
  }
}

void KeyedPool::reorder(Slot slot, auto change) {
  auto node = idle_.extract(place(slot));
  change(entries_[slot]);
  if (!node) return;
  node.value() = place(slot);
  idle_.insert(std::move(node));
}

void KeyedPool::reorder(const Key& key, auto change) {
  if (const auto found = slots_.find(key); found != slots_.end()) reorder(found->second, change);
}

void KeyedPool::raise(Keys keys, Ranks ranks) {
  for (size_t page = 0; page < keys.size(); ++page)
    reorder(keys[page], [&](Entry& entry) { entry.rank = ranks[page], entry.grade = kGrades; });
}

void KeyedPool::regrade(RunId run, int grade) {
  std::vector<Slot>& slots = members_[run - history_->first()];
  std::erase_if(slots, [&](Slot slot) {
    return entries_[slot].run != run || entries_[slot].grade == kGrades;
  });
  slots.shrink_to_fit();
  for (Slot slot : slots) reorder(slot, [&](Entry& entry) { entry.grade = grade; });
}

void KeyedPool::leave(Keys keys, TokenList tokens, int prompt_length) {
  if (!history_ || keys.empty()) return;
  History& history = *history_;
  Sequence sequence{};
  sequence.scope.assign(keys[0].begin(), keys[0].end());  // It covers the salt and the adapter.
  sequence.tokens = std::move(tokens);
  sequence.prompt_length = prompt_length, sequence.committed = sequence.known();
  Visit visit;
  history.arrive(sequence, visit);
  const RunId first = history.end();
  history.leave(sequence, visit);
  size_t end = keys.size();
  for (RunId run = first; run != history.end(); ++run) {  // Tail first.
    const size_t begin = std::min<size_t>(history[run].begin * pages_per_block_, end);
    const int grade = grade_of(history, history[run], 0);
    std::vector<Slot>& slots = members_.emplace_back();
    for (const Key& key : keys.first(std::exchange(end, begin)).subspan(begin)) {
      const auto found = slots_.find(key);
      if (found == slots_.end()) continue;
      reorder(slots.emplace_back(found->second),
              [&](Entry& entry) { entry.run = run, entry.grade = grade; });
    }
  }
  for (; history.overflows(); history.forget_oldest(), members_.pop_front())
    regrade(history.first(), 0);
  history.tick([&](RunId run) { regrade(run, grade_of(history, history[run], 0)); });
}

void KeyedPool::keep(Keys keys, int change) {
  for (const Key& key : keys) {
    const bool kept = (kept_[key] += change) > 0;
    if (!kept) kept_.erase(key);
    reorder(key, [&](Entry& entry) { entry.kept = kept; });
  }
}

void KeyedPool::clear() {
  for (const auto& [key, slot] : slots_) {
    entries_[slot].named = false;
    if (!entries_[slot].holds) free_.push_back(slot);
  }
  slots_.clear();
  idle_.clear();
}

}  // namespace kvflow::keyed
