#include "copy/host_copier.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace kvflow::copy {
namespace {

constexpr uint64_t kInlineBytes = 64 << 10;  // Copied in less time than a thread takes to wake.
constexpr uint64_t kShareBytes = 2 << 20;
constexpr uint64_t kBypassCacheBatchBytes = 1 << 20;
constexpr uint64_t kBypassCacheSpanBytes = 1024;

void copy_through_cache(const Span& span) {
  if (span.bytes == 0) return;
  std::memcpy(reinterpret_cast<void*>(span.destination), reinterpret_cast<void*>(span.source),
              span.bytes);
}

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
constexpr uint64_t kLineBytes = 64;

__attribute__((target("avx"))) void stream_lines_avx(const Span& lines) {
  auto* from = reinterpret_cast<const __m256i*>(lines.source);
  auto* to = reinterpret_cast<__m256i*>(lines.destination);
  for (uint64_t i = 0; i < lines.bytes / sizeof(__m256i); i += 2) {
    const __m256i low = _mm256_loadu_si256(from + i), high = _mm256_loadu_si256(from + i + 1);
    _mm256_stream_si256(to + i, low);
    _mm256_stream_si256(to + i + 1, high);
  }
}

void stream_lines_sse2(const Span& lines) {
  auto* from = reinterpret_cast<const __m128i*>(lines.source);
  auto* to = reinterpret_cast<__m128i*>(lines.destination);
  for (uint64_t i = 0; i < lines.bytes / sizeof(__m128i); ++i) {
    _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
  }
}

// memcpy bypasses the cache only for one huge call; for a page it reads the destination first.
void copy_past_cache(std::span<const Span> spans) {
  static const auto stream_lines =
      __builtin_cpu_supports("avx") ? stream_lines_avx : stream_lines_sse2;
  for (const Span& span : spans) {
    if (span.bytes < kBypassCacheSpanBytes) {
      copy_through_cache(span);
      continue;
    }
    const uint64_t head = -span.destination % kLineBytes;
    const uint64_t tail = (span.bytes - head) % kLineBytes, end = span.bytes - tail;
    copy_through_cache({span.source, span.destination, head});
    stream_lines({span.source + head, span.destination + head, end - head});
    copy_through_cache({span.source + end, span.destination + end, tail});
  }
  _mm_sfence();  // Non-temporal stores are not ordered by the mutex that publishes them.
}
#else
// Arm cores detect a streaming write themselves, and ThreadSanitizer sees only ordinary stores.
void copy_past_cache(std::span<const Span> spans) {
  std::ranges::for_each(spans, copy_through_cache);
}
#endif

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
