// How workers tell the event loop that work has ended, without taking the GIL.
#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

namespace kvflow::copy {

using Ticket = uint64_t;

// Zero is success, and a positive status is the CUDA driver's.
using Status = int;
constexpr Status kAbandoned = -1;

class Completions {
 public:
  using Ended = std::vector<std::pair<Ticket, Status>>;

  Completions() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  Completions(const Completions&) = delete;
  Completions& operator=(const Completions&) = delete;
  ~Completions() { close(descriptor_); }

  // Readable whenever `take` has something to return.
  int descriptor() const { return descriptor_; }

  void post(Ticket ticket, Status status) {
    bool first;
    {
      std::lock_guard lock(mutex_);
      first = ended_.empty();
      ended_.emplace_back(ticket, status);
    }
    if (first) eventfd_write(descriptor_, 1);
  }

  Ended take() {
    // Reset the descriptor first: a post in between then costs a spare wake-up, not a lost one.
    eventfd_t count;
    eventfd_read(descriptor_, &count);
    std::lock_guard lock(mutex_);
    return std::exchange(ended_, {});
  }

 private:
  const int descriptor_;
  std::mutex mutex_;
  Ended ended_;
};

}  // namespace kvflow::copy
