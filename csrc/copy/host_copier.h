// Threads that copy batches between host addresses.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "copy/completions.h"
#include "copy/span.h"

namespace kvflow::copy {

class HostCopier {
 public:
  HostCopier(std::shared_ptr<Completions> completions, int threads);
  ~HostCopier() { stop(); }

  // Returns false, and posts nothing, if the batch was small enough to be copied on the spot.
  bool submit(Ticket ticket, std::span<const Span> spans);

  // Joins the threads. Batches that are not complete are posted as abandoned.
  void stop();

 private:
  struct Batch {
    Ticket ticket;
    std::vector<Span> spans;  // Those from `next` on are unclaimed.
    bool bypass_cache;
    size_t next = 0;
    int shares_running = 0;
  };

  void work();
  static void claim_share(Batch& batch, std::vector<Span>& share);

  std::shared_ptr<Completions> completions_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::shared_ptr<Batch>> unclaimed_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace kvflow::copy
