// Limits the bytes that are at the device at once. Some devices report a whole queue's completions
// together, and would then sit idle while it is all verified and copied. With the rest waiting
// here, the next transfer starts as soon as one ends.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <mutex>

namespace kvflow::disk {

class Turnstile {
 public:
  // `transfer` returns an errno, and does not throw.
  template <typename Transfer>
  int pass(uint64_t bytes, Transfer transfer) {
    std::unique_lock lock(mutex_);
    const auto own = passing_.insert(passing_.end(), {Clock::now() + kPatience, bytes});
    while (Clock::now() < own->overdue && is_crowded(own)) ended_.wait_until(lock, own->overdue);
    lock.unlock();
    const int error = transfer();
    lock.lock();
    passing_.erase(own);
    lock.unlock();
    ended_.notify_all();
    return error;
  }

 private:
  using Clock = std::chrono::steady_clock;
  struct Passage {
    Clock::time_point overdue;  // from then on it neither waits nor is waited for: it may hang
    uint64_t bytes;
  };
  using Position = std::list<Passage>::iterator;

  static constexpr uint64_t kBytes = 8 << 20;
  static constexpr std::chrono::milliseconds kPatience{25};

  bool is_crowded(Position own) {
    const auto now = Clock::now();
    uint64_t ahead = 0;
    for (auto other = passing_.begin(); other != own; ++other) {
      if (now < other->overdue) ahead += other->bytes;
    }
    return ahead >= kBytes;
  }

  std::mutex mutex_;
  std::condition_variable ended_;
  std::list<Passage> passing_;
};

}  // namespace kvflow::disk
