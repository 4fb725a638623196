#include "disk/checksum.h"

#include <array>
#include <cstring>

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
constexpr size_t kLane = 8192;

uint32_t skip_lane(uint32_t state) {
  constexpr auto kColumns = [] {
    std::array<uint32_t, 32> columns{append_zero_bytes(1u << 31, kLane)};
    for (size_t i = 1; i < 32; ++i) columns[i] = times_x(columns[i - 1]);
    return columns;
  }();
  uint32_t product = 0;
  for (size_t i = 0; i < 32; ++i) product ^= kColumns[i] & -((state >> (31 - i)) & 1);
  return product;
}

// The instruction has a latency of three cycles, so three lanes run side by side.
KVFLOW_CRC_TARGET uint32_t crc32c_hardware(const uint8_t* bytes, size_t size, uint32_t previous) {
  uint64_t state = ~previous;
  for (; size >= 3 * kLane; bytes += 3 * kLane, size -= 3 * kLane) {
    uint64_t second = 0, third = 0;
    for (size_t at = 0; at < kLane; at += 8) {
      state = KVFLOW_CRC_WORD(state, word_at(bytes + at));
      second = KVFLOW_CRC_WORD(second, word_at(bytes + kLane + at));
      third = KVFLOW_CRC_WORD(third, word_at(bytes + 2 * kLane + at));
    }
    state = skip_lane(skip_lane(state) ^ second) ^ third;
  }
  for (; size >= 8; bytes += 8, size -= 8) state = KVFLOW_CRC_WORD(state, word_at(bytes));
  return crc32c_portable(bytes, size, ~static_cast<uint32_t>(state));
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
  static const bool present = KVFLOW_CRC_PRESENT;
  if (present) return crc32c_hardware(static_cast<const uint8_t*>(data), size, previous);
#endif
  return crc32c_portable(data, size, previous);
}

}  // namespace kvflow::disk
