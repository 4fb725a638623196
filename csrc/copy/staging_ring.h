// A fixed pinned buffer, lent in slots that return in any order: streams end in any order.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

namespace kvflow::copy {

class StagingRing {
 public:
  using Slots = std::vector<uint64_t>;  // Addresses.
  static constexpr uint64_t kSlotBytes = 64 << 10;

  StagingRing(uint64_t address, uint64_t bytes) {
    for (uint64_t at = 0; at + kSlotBytes <= bytes; at += kSlotBytes) free_.push_back(address + at);
    capacity_ = free_.size();
  }

  size_t capacity() const { return capacity_; }

  // All `count` slots, or none if they are not free within `patience`.
  Slots take(size_t count, std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    const auto deadline = std::chrono::steady_clock::now() + patience;
    if (!returned_.wait_until(lock, deadline, [&] { return free_.size() >= count; })) return {};
    Slots slots(free_.end() - count, free_.end());
    free_.resize(free_.size() - count);
    return slots;
  }

  void give_back(const Slots& slots) {
    if (slots.empty()) return;
    std::lock_guard lock(mutex_);
    free_.insert(free_.end(), slots.begin(), slots.end());
    returned_.notify_all();
  }

 private:
  size_t capacity_;
  std::mutex mutex_;
  std::condition_variable returned_;
  Slots free_;
};

}  // namespace kvflow::copy
