// Leave for a store to touch pages where they lie, which their owner can take back at any time.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <mutex>
#include <shared_mutex>
#include <span>

#include "disk/format.h"

namespace kvflow::disk {

struct Revoked : std::exception {
  const char* what() const noexcept override { return "the pages were taken back"; }
};

class Permit {
 public:
  // `access` must be short, and must not wait for a disk or a network.
  template <typename Access>
  auto use(Access access) {
    if (revoked_) throw Revoked();
    const std::shared_lock lock(mutex_);
    if (revoked_) throw Revoked();
    return access();
  }

  // Once this returns, no processor touches the pages under this permit.
  void revoke() {
    revoked_ = true;
    const std::unique_lock lock(mutex_);
  }
  bool revoked() const { return revoked_; }

  uint32_t checksum(const Key& key, const uint8_t* page, uint64_t size) {
    uint32_t crc = crc32c(key.data(), key.size());
    in_stretches(size, [&](uint64_t at, uint64_t length) { crc = crc32c(page + at, length, crc); });
    return crc;
  }

  // Returns the checksum.
  uint32_t fill(const Key& key, uint8_t* page, const uint8_t* source, uint64_t size) {
    uint32_t crc = crc32c(key.data(), key.size());
    in_stretches(size, [&](uint64_t at, uint64_t length) {
      crc = crc32c_copying(page + at, source + at, length, crc);
    });
    return crc;
  }

  // Bytes that failed their check may be any values, which a kernel must never meet.
  void wipe(uint8_t* page, uint64_t size) {
    in_stretches(size, [&](uint64_t at, uint64_t length) { std::memset(page + at, 0, length); });
  }

 private:
  static constexpr uint64_t kStretch = 192 << 10;

  template <typename Access>
  void in_stretches(uint64_t size, Access access) {
    for (uint64_t at = 0; at < size; at += kStretch) {
      use([&] { access(at, std::min(kStretch, size - at)); });
    }
  }

  std::shared_mutex mutex_;
  std::atomic<bool> revoked_ = false;
};

// Pages in memory. Without a permit they are in staging, which is the store's until it returns.
struct Batch {
  std::span<const Key> keys;
  const uint64_t* addresses;
  const uint64_t* sizes;
  Permit* permit = nullptr;

  uint8_t* memory(size_t row) const { return reinterpret_cast<uint8_t*>(addresses[row]); }
  uint32_t checksum(size_t row) const {
    return permit ? permit->checksum(keys[row], memory(row), sizes[row])
                  : page_checksum(keys[row], memory(row), sizes[row]);
  }
};

}  // namespace kvflow::disk
