#include "copy/host_copier.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <stdexcept>

#include "copy/memory_copy.h"

namespace kvflow::copy {
namespace {

constexpr uint64_t kInlineBytes = 64 << 10;  // Copied in less time than a thread takes to wake.
constexpr uint64_t kShareBytes = 2 << 20;
constexpr uint64_t kBypassCacheBatchBytes = 1 << 20;

}  // namespace

HostCopier::HostCopier(std::shared_ptr<Completions> completions, int threads)
    : completions_(std::move(completions)) {
  try {
    for (int i = 0; i < std::max(threads, 1); ++i) threads_.emplace_back([this] { work(); });
  } catch (...) {
    stop();
    throw;
  }
}

bool HostCopier::submit(Ticket ticket, std::span<const Span> spans) {
  uint64_t total = 0;
  for (const Span& span : spans) total += span.bytes;
  if (total <= kInlineBytes) {
    std::ranges::for_each(spans, copy_through_cache);
    return false;
  }
  auto batch = std::make_shared<Batch>(
      Batch{ticket, {spans.begin(), spans.end()}, total >= kBypassCacheBatchBytes});
  {
    std::lock_guard lock(mutex_);
    if (stopping_) throw std::runtime_error("the copy threads have stopped");
    unclaimed_.push_back(std::move(batch));
  }
  wake_.notify_one();
  return true;
}

void HostCopier::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
  for (const auto& batch : unclaimed_) completions_->post(batch->ticket, kAbandoned);
  unclaimed_.clear();
}

void HostCopier::claim_share(Batch& batch, std::vector<Span>& share) {
  share.clear();
  uint64_t room = kShareBytes;
  while (room > 0 && batch.next < batch.spans.size()) {
    Span& span = batch.spans[batch.next];
    const uint64_t bytes = std::min(room, span.bytes);
    share.push_back({span.source, span.destination, bytes});
    span = {span.source + bytes, span.destination + bytes, span.bytes - bytes};
    room -= bytes;
    if (span.bytes == 0) ++batch.next;
  }
  ++batch.shares_running;
}

void HostCopier::work() {
  pthread_setname_np(pthread_self(), "kvflow-copy");
  // A batch thread does not preempt the event loop that woke it.
  const sched_param priority{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);

  std::vector<Span> share;
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return stopping_ || !unclaimed_.empty(); });
    if (stopping_) return;
    // Batches take turns, so that a short load is not stuck behind a long write.
    const std::shared_ptr<Batch> batch = std::move(unclaimed_.front());
    unclaimed_.pop_front();
    claim_share(*batch, share);
    if (batch->next < batch->spans.size()) unclaimed_.push_back(batch);
    if (!unclaimed_.empty()) wake_.notify_one();

    lock.unlock();
    if (batch->bypass_cache) {
      copy_past_cache(share);
    } else {
      std::ranges::for_each(share, copy_through_cache);
    }
    lock.lock();

    if (--batch->shares_running == 0 && batch->next == batch->spans.size()) {
      lock.unlock();
      completions_->post(batch->ticket, 0);
      lock.lock();
    }
  }
}

}  // namespace kvflow::copy
