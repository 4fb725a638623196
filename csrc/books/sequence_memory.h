// Where sequences and their tokens lie. The interpreter's lock guards both.
#pragma once

#include <bit>
#include <memory_resource>
#include <utility>

#include "index/types.h"

namespace kvflow {

// Records of one size, side by side since a step visits every row. They lie an odd number of cache
// lines apart: at a power of two, their first lines would compete for a few of the cache's sets.
class RecordMemory final : public std::pmr::memory_resource {
  static constexpr size_t kLine = 64;

  void* do_allocate(size_t bytes, size_t) override {
    if (!free_) return fresh_.allocate((ceil_div(bytes, kLine) | 1) * kLine, kLine);
    return std::exchange(free_, *static_cast<void**>(free_));
  }
  void do_deallocate(void* record, size_t, size_t) override {
    *static_cast<void**>(record) = std::exchange(free_, record);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::pmr::monotonic_buffer_resource fresh_;
  void* free_ = nullptr;
};

// Keeps one list of each size for the next request. malloc would return a long one's pages to the
// system, and fault them in again.
class SpareTokenLists {
 public:
  // An empty one, with room for this many tokens.
  TokenList take(size_t tokens) {
    TokenList list;
    if (TokenList* spare = place_for(tokens); spare && spare->capacity() >= tokens)
      list.swap(*spare);
    list.reserve(tokens);
    return list;
  }
  void give_back(TokenList list) {
#ifdef __SANITIZE_ADDRESS__
    return;  // So that a use after this is reported.
#endif
    list.clear();
    TokenList* spare = place_for(list.capacity());
    if (spare && spare->capacity() < list.capacity()) spare->swap(list);
  }

 private:
  TokenList* place_for(size_t tokens) {
    const size_t octave = std::bit_width(tokens);
    return octave < spares_.size() ? &spares_[octave] : nullptr;
  }

  std::array<TokenList, 19> spares_;  // Up to 2 MiB in all.
};

}  // namespace kvflow
