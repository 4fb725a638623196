// The kinds of layer.
#pragma once

#include "kinds/layer_kind.h"

namespace kvflow {

struct FullAttention final : LayerKind {
  FullAttention() : LayerKind(Keeps::kEveryBlock) {}
};

struct SlidingWindow final : LayerKind {
  SlidingWindow(int window, int sinks)
      : LayerKind(Keeps::kRecentBlocks), window(window), sinks(sinks) {}

  BlockRange stale(Position at) const override {
    int begin = static_cast<int>(ceil_div(std::min(at.tokens, sinks), at.block_tokens));
    return {begin, std::max(begin, (at.tokens + 1 - window) / at.block_tokens)};
  }
  int64_t next_stale(Position at) const override {
    return (stale(at).end + int64_t{1}) * at.block_tokens + window - 1;
  }
  int reach() const override { return window; }

  const int window, sinks;
};

// A token reads back to the last multiple of `size`.
struct ChunkedAttention final : LayerKind {
  explicit ChunkedAttention(int size) : LayerKind(Keeps::kRecentBlocks), size(size) {}

  BlockRange stale(Position at) const override {
    return {0, (at.tokens - at.tokens % size) / at.block_tokens};
  }
  int64_t next_stale(Position at) const override { return (at.tokens / size + int64_t{1}) * size; }
  int reach() const override { return size; }

  const int size;
};

// One page, rewritten by every token, and cached under the block that it has reached. During a
// step, entry n of its table gets the state without the step's last n tokens.
struct RecurrentState final : LayerKind {
  explicit RecurrentState(int drafts = 0) : LayerKind(Keeps::kState), drafts(drafts) {}

  bool can_resume(Position at, const CachedBlocks& cached) const override {
    return at.tokens % at.block_tokens || cached.has(at.blocks() - 1, at.blocks());
  }
  int table_length(Position) const override { return 1 + drafts; }
  int first_block(Position at) const override { return at.blocks() - 1; }
  int first_written(Position) const override { return 0; }
  void write_slots(const Slot* table, Position, std::span<int64_t> slots) const override {
    int later = std::ssize(slots);
    for (int64_t& slot : slots) slot = table[--later <= drafts ? later : 0];
  }

  const int drafts;
};

// The request's own tokens read all of it, and write none.
struct CrossAttention final : LayerKind {
  CrossAttention() : LayerKind(Keeps::kEncoded) {}

  int length(Position end) const override { return end.encoder.length; }
  int table_length(Position end) const override {
    return static_cast<int>(ceil_div(end.encoder.length, end.block_tokens));
  }
  int first_written(Position at) const override { return at.encoded() ? table_length(at) : 0; }
  void write_slots(const Slot*, Position, std::span<int64_t> slots) const override {
    std::ranges::fill(slots, -1);
  }
};

}  // namespace kvflow
