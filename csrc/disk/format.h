// The bytes on disk. docs/formats.md describes them.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "disk/checksum.h"

namespace kvflow::disk {

static_assert(std::endian::native == std::endian::little);

using Key = std::array<uint8_t, 32>;

constexpr uint32_t kVersion = 1;
constexpr uint64_t kBlock = 4096;
constexpr uint64_t kLargestPage = uint64_t{1} << 40;

constexpr uint64_t blocks_for(uint64_t bytes) { return (bytes + kBlock - 1) / kBlock; }

inline uint32_t page_checksum(const Key& key, const void* data, size_t size) {
  return crc32c(data, size, crc32c(key.data(), key.size()));
}

// The start of the first block of each file.
struct Header {
  std::array<char, 8> magic{'k', 'v', 'f', 'l', 'o', 'w', '\r', '\n'};
  uint32_t version = kVersion;
  uint32_t crc = 0;

  uint32_t expected_crc() const { return crc32c(this, offsetof(Header, crc)); }
};

// One run of blocks of one page. An unused slot is all zeros.
struct Record {
  Key key;
  uint64_t owner;
  uint64_t rank;
  uint64_t serial;
  uint64_t page_size;
  uint64_t start;
  uint32_t blocks;
  uint32_t blocks_before;
  uint32_t page_crc;
  uint32_t crc;

  uint32_t expected_crc() const { return crc32c(this, offsetof(Record, crc)); }
  bool intact() const { return blocks > 0 && crc == expected_crc(); }
  bool operator==(const Record&) const = default;
};
static_assert(sizeof(Record) == 88);

constexpr uint64_t kSlotsPerBlock = kBlock / sizeof(Record);
constexpr uint64_t kMostIndexBlocks = uint64_t{1} << 19;

struct IndexBlock {
  std::array<Record, kSlotsPerBlock> records;
  std::array<uint8_t, kBlock % sizeof(Record)> padding;
};
static_assert(sizeof(IndexBlock) == kBlock);

// How a quota is shared out. The index gets a slot for every block of data, so that space can go
// to pages of any size.
struct Limits {
  static constexpr uint64_t kFixedBlocks = 3;  // two headers, and the folder itself
  static constexpr uint64_t kSmallestQuota = (kFixedBlocks + 2) * kBlock;

  uint64_t quota = 0;
  uint64_t index_blocks = 0;
  uint64_t data_blocks = 0;

  Limits() = default;
  explicit Limits(uint64_t bytes) : quota(bytes) {
    const uint64_t blocks = std::max(bytes / kBlock, kFixedBlocks) - kFixedBlocks;
    index_blocks = std::min((blocks + kSlotsPerBlock) / (kSlotsPerBlock + 1), kMostIndexBlocks);
    data_blocks = blocks - index_blocks;
  }
  uint64_t slots() const { return index_blocks * kSlotsPerBlock; }
};

}  // namespace kvflow::disk
