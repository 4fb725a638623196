// Copies within host memory, on the calling thread.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "copy/span.h"

namespace kvflow::copy {

constexpr uint64_t kBypassCacheSpanBytes = 1024;

inline void copy_through_cache(const Span& span) {
  if (span.bytes == 0) return;
  std::memcpy(reinterpret_cast<void*>(span.destination), reinterpret_cast<void*>(span.source),
              span.bytes);
}

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
constexpr uint64_t kLineBytes = 64;

__attribute__((target("avx"))) inline void stream_lines_avx(const Span& lines) {
  auto* from = reinterpret_cast<const __m256i*>(lines.source);
  auto* to = reinterpret_cast<__m256i*>(lines.destination);
  for (uint64_t i = 0; i < lines.bytes / sizeof(__m256i); i += 2) {
    const __m256i low = _mm256_loadu_si256(from + i), high = _mm256_loadu_si256(from + i + 1);
    _mm256_stream_si256(to + i, low);
    _mm256_stream_si256(to + i + 1, high);
  }
}

inline void stream_lines_sse2(const Span& lines) {
  auto* from = reinterpret_cast<const __m128i*>(lines.source);
  auto* to = reinterpret_cast<__m128i*>(lines.destination);
  for (uint64_t i = 0; i < lines.bytes / sizeof(__m128i); ++i) {
    _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
  }
}

// memcpy bypasses the cache only for one huge call; for a page it reads the destination first.
inline void copy_past_cache(std::span<const Span> spans) {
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
inline void copy_past_cache(std::span<const Span> spans) {
  std::ranges::for_each(spans, copy_through_cache);
}
#endif

}  // namespace kvflow::copy
