#include "index/sha256.h"

#include <bit>
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace kvflow {
namespace {

static_assert(std::endian::native == std::endian::little, "keys hash integers as they lie");

using State = std::array<uint32_t, 8>;
constexpr size_t kChunk = 64;
constexpr State kInitial = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                            0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
alignas(16) constexpr uint32_t kRounds[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

void compress_one(State& state, const uint8_t* chunk) {
  using std::rotr;
  uint32_t words[64];
  std::memcpy(words, chunk, kChunk);
  for (int i = 0; i < 16; ++i) words[i] = __builtin_bswap32(words[i]);
  for (int i = 16; i < 64; ++i) {
    uint32_t far = words[i - 15], near = words[i - 2];
    words[i] = words[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ (far >> 3)) + words[i - 7] +
               (rotr(near, 17) ^ rotr(near, 19) ^ (near >> 10));
  }
  State v = state;
  for (int i = 0; i < 64; ++i) {
    auto [a, b, c, d, e, f, g, h] = v;
    uint32_t first =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRounds[i] + words[i];
    uint32_t second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    v = {first + second, a, b, c, d + first, e, f, g};
  }
  for (int i = 0; i < 8; ++i) state[i] += v[i];
}

// Each returns the new state as a digest.
Key compress_portable(State& state, const uint8_t* chunk, size_t chunks) {
  for (; chunks--; chunk += kChunk) compress_one(state, chunk);
  State words = state;
  for (uint32_t& word : words) word = __builtin_bswap32(word);
  return std::bit_cast<Key>(words);
}

#if defined(__x86_64__)
[[gnu::target("sha,sse4.1")]] Key compress_extensions(State& state, const uint8_t* chunk,
                                                      size_t chunks) {
  auto lanes = [&](int a, int b, int c, int d) {
    return _mm_set_epi32(state[a], state[b], state[c], state[d]);
  };
  const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
  __m128i abef = lanes(0, 1, 4, 5), cdgh = lanes(2, 3, 6, 7), words[4];
  for (; chunks--; chunk += kChunk) {
    const __m128i abef_before = abef, cdgh_before = cdgh;
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      __m128i& next = words[i % 4];
      if (i < 4) {
        next = _mm_shuffle_epi8(_mm_loadu_si128(reinterpret_cast<const __m128i*>(chunk) + i),
                                big_endian);
      } else {
        __m128i last = words[(i + 3) % 4];
        next = _mm_add_epi32(_mm_sha256msg1_epu32(next, words[(i + 1) % 4]),
                             _mm_alignr_epi8(last, words[(i + 2) % 4], 4));
        next = _mm_sha256msg2_epu32(next, last);
      }
      __m128i input =
          _mm_add_epi32(next, _mm_load_si128(reinterpret_cast<const __m128i*>(kRounds) + i));
      cdgh = _mm_sha256rnds2_epu32(cdgh, abef, input);
      abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(input, 8));
    }
    abef = _mm_add_epi32(abef, abef_before), cdgh = _mm_add_epi32(cdgh, cdgh_before);
  }
  const __m128i plain[] = {_mm_shuffle_epi32(_mm_unpackhi_epi64(cdgh, abef), 0x1b),
                           _mm_shuffle_epi32(_mm_unpacklo_epi64(cdgh, abef), 0x1b)};
  const __m128i swapped[] = {_mm_shuffle_epi8(plain[0], big_endian),
                             _mm_shuffle_epi8(plain[1], big_endian)};
  state = std::bit_cast<State>(plain);
  return std::bit_cast<Key>(swapped);
}
#endif

auto choose_compress() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_SHA)) return &compress_extensions;
#endif
  return &compress_portable;
}

const auto compress = choose_compress();

Key digest(std::span<const uint8_t> head, const void* data, size_t size) {
  State state = kInitial;
  const uint64_t bits = __builtin_bswap64(8 * (head.size() + size));
  const auto* bytes = static_cast<const uint8_t*>(data);
  alignas(16) uint8_t end[3 * kChunk];  // All of a short message, and the rest of a long one.
  size_t filled = head.size();
  std::ranges::copy(head, end);
  if (filled + size > 2 * kChunk) {
    const size_t first = kChunk - filled, chunks = (size - first) / kChunk;
    std::copy_n(bytes, first, end + filled);
    compress(state, end, 1);
    compress(state, bytes + first, chunks);
    bytes += first + chunks * kChunk, size -= first + chunks * kChunk, filled = 0;
  }
  if (size) std::memcpy(end + filled, bytes, size);
  filled += size;
  static constexpr uint8_t kPadding[kChunk] = {0x80};
  std::memcpy(end + filled, kPadding, kChunk);
  const size_t chunks = (filled + sizeof bits) / kChunk + 1;
  std::memcpy(end + chunks * kChunk - sizeof bits, &bits, sizeof bits);
  return compress(state, end, chunks);
}

}  // namespace

Key sha256(const void* data, size_t size) { return digest({}, data, size); }

Key chain(const Key& prefix, const void* data, size_t size) { return digest(prefix, data, size); }

}  // namespace kvflow
