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
  int reach() const override { return window; }

  const int window, sinks;
};

// One page, rewritten by every token, and cached under the block that it has reached.
struct RecurrentState final : LayerKind {
  RecurrentState() : LayerKind(Keeps::kState) {}

  bool can_resume(Position at, const CachedBlocks& cached) const override {
    return at.tokens % at.block_tokens || cached.has(at.blocks() - 1, at.blocks());
  }
  int table_length(Position) const override { return 1; }
  int first_block(Position at) const override { return at.blocks() - 1; }
  int first_written(Position) const override { return 0; }
  void write_slots(const Slot* table, Position, std::span<int64_t> slots) const override {
    std::ranges::fill(slots, table[0]);
  }
};

}  // namespace kvflow
