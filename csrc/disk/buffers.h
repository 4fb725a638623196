// Memory for direct reads whose pages lie elsewhere. A read that hangs keeps only one of these.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

namespace kvflow::disk {

class Buffers {
 public:
  struct Free {
    void operator()(uint8_t* memory) const { std::free(memory); }
  };
  struct Buffer {
    std::unique_ptr<uint8_t, Free> memory;
    uint64_t size = 0;
  };

  Buffer take(uint64_t size) {
    Buffer buffer;
    if (const std::lock_guard lock(mutex_); !spare_.empty()) {
      buffer = std::move(spare_.back());
      spare_.pop_back();
    }
    if (buffer.size >= size) return buffer;
    buffer.size = (size + kHugePage - 1) / kHugePage * kHugePage;
    buffer.memory.reset(static_cast<uint8_t*>(std::aligned_alloc(kHugePage, buffer.size)));
    if (!buffer.memory) throw std::bad_alloc();
    ::madvise(buffer.memory.get(), buffer.size, MADV_HUGEPAGE);  // Far fewer pages to pin.
    return buffer;
  }

  void give_back(Buffer buffer) {
    const std::lock_guard lock(mutex_);
    if (spare_.size() < kMostSpare) spare_.push_back(std::move(buffer));
  }

 private:
  static constexpr uint64_t kHugePage = 2 << 20;
  static constexpr size_t kMostSpare = 8;

  std::mutex mutex_;
  std::vector<Buffer> spare_;
};

}  // namespace kvflow::disk
