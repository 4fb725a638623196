#include "disk/checksum.h"

#include <array>
#include <cstring>

#include "copy/memory_copy.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define KVFLOW_CRC_TARGET __attribute__((target("sse4.2")))
#define KVFLOW_CRC_WORD _mm_crc32_u64
#define KVFLOW_CRC_PRESENT __builtin_cpu_supports("sse4.2")
#elif defined(__aarch64__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define KVFLOW_CRC_TARGET __attribute__((target("+crc")))
#define KVFLOW_CRC_WORD __crc32cd
#define KVFLOW_CRC_PRESENT (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif

namespace kvflow::disk {
namespace {

// Polynomials are bit-reversed: the top bit is the constant term.
constexpr uint32_t times_x(uint32_t value) { return (value >> 1) ^ (value & 1 ? 0x82F63B78 : 0); }

constexpr uint32_t append_zero_bytes(uint32_t value, size_t count) {
  for (size_t bit = 0; bit < 8 * count; ++bit) value = times_x(value);
  return value;
}

constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t value = byte;
    for (auto& table : tables) table[byte] = value = append_zero_bytes(value, 1);
  }
  return tables;
}();

uint64_t word_at(const uint8_t* bytes) {
  uint64_t word;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

#ifdef KVFLOW_CRC_TARGET
constexpr size_t kLine = 64, kLongLane = 8192, kShortLane = 1344;  // Three of those fit in 4 KiB.

template <size_t kLane>
uint32_t skip_lane(uint32_t state) {
  static constexpr auto kColumns = [] {
    std::array<uint32_t, 32> columns{append_zero_bytes(1u << 31, kLane)};
    for (size_t i = 1; i < 32; ++i) columns[i] = times_x(columns[i - 1]);
    return columns;
  }();
  uint32_t product = 0;
  for (size_t i = 0; i < 32; ++i) product ^= kColumns[i] & -((state >> (31 - i)) & 1);
  return product;
}

// The instruction has a latency of three cycles, so three lanes run side by side. `on_line` is
// given each line in turn: stores that bypass the cache are six times slower in three streams.
template <size_t kLane>
KVFLOW_CRC_TARGET uint32_t add_lanes(uint64_t state, const uint8_t*& bytes, size_t& size,
                                     auto on_line) {
  for (; size >= 3 * kLane; bytes += 3 * kLane, size -= 3 * kLane) {
    uint64_t second = 0, third = 0;
    for (const uint8_t *line = bytes, *end = bytes + kLane; line < end; line += kLine) {
#pragma GCC unroll 8
      for (size_t at = 0; at < kLine; at += 8) {
        state = KVFLOW_CRC_WORD(state, word_at(line + at));
        second = KVFLOW_CRC_WORD(second, word_at(line + kLane + at));
        third = KVFLOW_CRC_WORD(third, word_at(line + 2 * kLane + at));
      }
#pragma GCC unroll 3
      for (size_t i = 0; i < 3; ++i) {
        const uint8_t* next = bytes + 3 * (line - bytes) + i * kLine;
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(next) + 3 * kLane));
        on_line(next);
      }
    }
    state = skip_lane<kLane>(skip_lane<kLane>(state) ^ second) ^ third;
  }
  return state;
}

// Leaves `bytes` and `size` at what is too short for lanes.
uint32_t crc32c_in_lanes(const uint8_t*& bytes, size_t& size, uint32_t previous, auto on_line) {
  const uint32_t state = add_lanes<kLongLane>(~previous, bytes, size, on_line);
  return ~add_lanes<kShortLane>(state, bytes, size, on_line);
}

KVFLOW_CRC_TARGET uint32_t crc32c_hardware(const uint8_t* bytes, size_t size, uint32_t previous) {
  uint64_t state = ~crc32c_in_lanes(bytes, size, previous, [](const uint8_t*) {});
  for (; size >= 8; bytes += 8, size -= 8) state = KVFLOW_CRC_WORD(state, word_at(bytes));
  return crc32c_portable(bytes, size, ~static_cast<uint32_t>(state));
}

bool has_instruction() {
  static const bool present = KVFLOW_CRC_PRESENT;
  return present;
}
#endif

}  // namespace

uint32_t crc32c_portable(const void* data, size_t size, uint32_t previous) {
  auto bytes = static_cast<const uint8_t*>(data);
  uint32_t state = ~previous;
  for (; size >= 8; bytes += 8, size -= 8) {
    const uint64_t word = word_at(bytes) ^ state;
    state = 0;
    for (size_t i = 0; i < 8; ++i) state ^= kTables[7 - i][(word >> 8 * i) & 0xFF];
  }
  for (; size > 0; ++bytes, --size) state = (state >> 8) ^ kTables[0][(state ^ *bytes) & 0xFF];
  return ~state;
}

uint32_t crc32c(const void* data, size_t size, uint32_t previous) {
#ifdef KVFLOW_CRC_TARGET
  if (has_instruction()) return crc32c_hardware(static_cast<const uint8_t*>(data), size, previous);
#endif
  return crc32c_portable(data, size, previous);
}

uint32_t crc32c_copying(uint8_t* target, const uint8_t* source, size_t size, uint32_t previous) {
  const uintptr_t distance = uintptr_t(target) - uintptr_t(source);
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
  if (has_instruction() && uintptr_t(target) % kLine == 0) {
    // The stores bypass the cache, and drain while the next lines are read.
    previous = crc32c_in_lanes(source, size, previous, [distance](const uint8_t* line) {
      auto* from = reinterpret_cast<const __m128i*>(line);
      auto* to = reinterpret_cast<__m128i*>(uintptr_t(line) + distance);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
    });
  }
#endif
  const copy::Span rest{uintptr_t(source), uintptr_t(source) + distance, size};
  previous = crc32c(source, size, previous);
  copy::copy_past_cache({&rest, 1});  // Its fence covers the stores above too.
  return previous;
}

}  // namespace kvflow::disk
