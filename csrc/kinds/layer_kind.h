// What the books ask of a kind of layer. Its two questions are where a request can resume, and
// which pages it can drop. A new kind is a subclass in kinds.h and a line in python/books.cpp.
#pragma once

#include "index/types.h"

namespace kvflow {

// What a request's cross-attention reads.
struct EncoderOutput {
  int length = 0;
  bool reused = false;  // It came with the hit. Otherwise the first forward pass writes it.
};

// A point in a request.
struct Position {
  int tokens, block_tokens;
  EncoderOutput encoder{};

  bool encoded() const { return tokens > 0 || encoder.reused; }
  int whole_blocks() const { return tokens / block_tokens; }
  int blocks() const { return (tokens + block_tokens - 1) / block_tokens; }
};

// Which whole blocks of a prompt one group has a page for, in memory or in a store.
class CachedBlocks {
 public:
  explicit CachedBlocks(int blocks) : blocks_(blocks) {}
  void add_first(int blocks) { first_ = blocks; }
  // In rising order, after those.
  void add(int block) {
    if (runs_.empty()) runs_.resize(blocks_ + 1);
    runs_[block + 1] = run_to(block) + 1;
  }
  bool has(int begin, int end) const { return run_to(end) >= end - begin; }

 private:
  // How many blocks in a row end at this boundary.
  int run_to(int end) const { return end <= first_ ? end : runs_.empty() ? 0 : runs_[end]; }

  int blocks_, first_ = 0;
  std::vector<int> runs_;
};

// The defaults are those of attention: a table with a page for each block. No call is per page.
class LayerKind {
 public:
  enum class Keeps {
    kEveryBlock,    // Pages are published as they fill, and every longer hit needs them.
    kRecentBlocks,  // The same, but they go stale.
    kState,         // The table never grows. Its first page is published as snapshots.
    kEncoded,       // The table holds an encoder's output, which is published whole.
  };

  explicit LayerKind(Keeps keeps) : keeps(keeps) {}
  virtual ~LayerKind() = default;

  // Whether a hit may end here. If that is inside a block, the block's own page is at hand.
  virtual bool can_resume(Position at, const CachedBlocks& cached) const {
    BlockRange unread = stale(at);
    int blocks = at.whole_blocks();
    return cached.has(0, std::min(unread.begin, blocks)) && cached.has(unread.end, blocks);
  }
  // The blocks that no token from here on will read. Neither end ever falls.
  virtual BlockRange stale(Position) const { return {0, 0}; }
  // No further block goes stale before a request has this many tokens.
  virtual int64_t next_stale(Position) const { return INT32_MAX; }
  // With kRecentBlocks, the most tokens that it looks back.
  virtual int reach() const { return 0; }

  // The positions that a kernel reads.
  virtual int length(Position end) const { return end.tokens; }
  virtual int table_length(Position end) const { return end.blocks(); }
  // The block that the table's first entry is cached under; later entries follow it.
  virtual int first_block(Position) const { return 0; }
  // The first entry that later tokens write. From it on, a request has pages of its own.
  virtual int first_written(Position at) const { return at.whole_blocks(); }
  // Where a kernel writes each of the tokens from `at` on.
  virtual void write_slots(const Slot* table, Position at, std::span<int64_t> slots) const {
    for (int64_t& slot : slots) {
      slot = int64_t{table[at.whole_blocks()]} * at.block_tokens + at.tokens % at.block_tokens;
      ++at.tokens;
    }
  }

  const Keeps keeps;
};

}  // namespace kvflow
