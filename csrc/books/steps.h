// One engine step: reserve, commit, and publish what is complete.
//
// Most rows of most steps are plain: they decode one token inside a block, which only moves their
// position. One pass moves those and lists the others. If the others are refused, it is undone.
#pragma once

#include "books/publisher.h"

namespace kvflow {

struct Steps {
  Outcome reserve(Rows rows, std::span<const int> counts);
  // Returns the rows whose prompt this completed. Without `tokens`, positions advance and the ids
  // follow in `supply`.
  std::vector<int> commit(Rows rows, std::span<const int> counts, const Token* tokens, Ticket fence,
                          bool publish);
  void supply(Rows rows, std::span<const int> starts, std::span<const int> counts, Tokens tokens);

  const Layout& layout;
  PageDirectory& pages;
  Allocator& allocator;
  Sequences& sequences;
  Publisher& publisher;
  struct Other {
    size_t row, first_token;
  };
  // Scratch.
  std::vector<Other, Uninitialised<Other>> others{};
  std::vector<std::pair<Sequence*, int>> growing{};  // Each with the blocks that it lacks.
  std::vector<Wanted> wanted{};
  std::vector<PageId> fresh{};
  Promise more{};

 private:
  void find_plain_ends(Sequence& sequence) const;
  void for_plain_rows(Rows rows, auto&& visit) const;
  Outcome reserve_others(Rows rows, std::span<const int> counts);
  Outcome grow(bool busy);
  void check_commit(Rows rows, size_t row, int count, const Token* tokens) const;
  [[gnu::noinline]] void commit_plain_rows(Rows rows, const int* counts, const Token* tokens);
  bool commit_row(Sequence& sequence, int count, const Token* tokens);
  // Whether it has a block past all that is reserved.
  bool has_surplus(const Sequence& sequence) const {
    return sequence.reserved + layout.extra_tokens <= (sequence.blocks - 1) * layout.block_tokens;
  }
  void drop_drafts(Sequence& sequence, int rejected);
  void drop_unneeded(Sequence& sequence);
};

}  // namespace kvflow
