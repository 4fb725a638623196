// One engine step: reserve, commit, and publish what is complete.
#pragma once

#include "books/publisher.h"

namespace kvflow {

struct Steps {
  Outcome reserve(Rows rows, std::span<const int> counts);
  // Returns the rows whose prompt this completed. Without `tokens`, positions advance and the ids
  // follow in `supply`.
  std::vector<int> commit(Rows rows, std::span<const int> counts, const Tokens* tokens,
                          Ticket fence, bool publish);
  void supply(Rows rows, std::span<const int> starts, std::span<const int> counts, Tokens tokens);

  const Layout& layout;
  PageDirectory& pages;
  Allocator& allocator;
  Sequences& sequences;
  Publisher& publisher;

 private:
  void check_commit(Rows rows, std::span<const int> counts, const Tokens* tokens) const;
  void drop_drafts(Sequence& sequence, int rejected);
  void drop_unneeded(Sequence& sequence);
};

}  // namespace kvflow
