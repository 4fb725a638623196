// The vocabulary of the books.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <vector>

namespace kvflow {

// Zero is "none" in each. Page 0 is the null page.
enum class PageId : uint32_t {};
enum class NodeId : uint32_t {};
enum class Ticket : uint32_t {};  // Names a transfer.
constexpr PageId kNoPage{};
constexpr NodeId kNoNode{};
constexpr Ticket kNoTicket{};

using Token = int32_t;  // Negative values stand for the first token of a media item.
using Tokens = std::span<const Token>;

// Growing leaves the new items uninitialised, for a caller that is about to write them.
template <class T>
struct Uninitialised : std::allocator<T> {
  template <class Other>
  struct rebind {
    using other = Uninitialised<Other>;
  };
  void construct(T*) {}
  void construct(T* place, const T& value) { *place = value; }
};
using TokenList = std::vector<Token, Uninitialised<Token>>;

using Slot = int32_t;  // A page's index in its group's view of a tier.
constexpr Slot kNoSlot = -1;
using Key = std::array<uint8_t, 32>;

enum Tier { kDevice, kHost };
constexpr int kTiers = 2;

enum class Outcome {
  kDone,
  kBusy,    // The room exists, but a copy or a forward pass must end first.
  kNoRoom,  // The room is promised to other requests.
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct BlockRange {
  int begin, end;
  bool contains(int block) const { return begin <= block && block < end; }
};

// How one tier's memory is cut into slabs, each of which serves one group at a time.
struct Geometry {
  int slabs;  // On the device, this counts the slab of the null page.
  int64_t slab_bytes;
  std::vector<int> pages_per_slab;
  // If groups share no memory, the pages of each, its own null page included. A slab is then one
  // page, and never changes group.
  std::vector<int> partitions{};

  static Geometry partitioned(const std::vector<int>& pages, int64_t slab_bytes) {
    int slabs = 1;
    for (int count : pages) slabs += count - 1;
    return {slabs, slab_bytes, std::vector<int>(pages.size(), 1), pages};
  }
};

struct InvalidArgument : std::runtime_error {
  using runtime_error::runtime_error;
};
// A reserve that reaches past what the request may ever hold.
struct RequestTooLarge : std::runtime_error {
  using runtime_error::runtime_error;
};
struct AuditFailure : std::runtime_error {
  using runtime_error::runtime_error;
};

inline void check(bool holds, const char* invariant) {
  if (!holds) throw AuditFailure(invariant);
}

}  // namespace kvflow
