// The ways onto the device. Each promises, pins and allocates, and starts the copies.
#pragma once

#include "books/match.h"
#include "books/publisher.h"

namespace kvflow {

struct Admission {
  // With a hit of up to `limit` tokens.
  Outcome admit(Sequence& sequence, const Promise& promise, int limit);
  // With fresh pages for the position that it is at, for someone else to fill.
  Outcome admit_blank(Sequence& sequence, const Promise& promise);
  Outcome admit_fork(Sequence& child, Sequence& parent, const Promise& promise);
  Outcome admit_from_host(Sequence& sequence, const Promise& promise);
  // Its copies and loads have ended well.
  void arrive(Sequence& sequence, bool filled);
  // Some of its loads from a store failed: it forgets those, and publishes the blocks before them.
  void keep_loaded(Sequence& sequence, std::span<const bool> loaded);

  const Layout& layout;
  PageDirectory& pages;
  Transfers& transfers;
  Allocator& allocator;
  Sequences& sequences;
  Publisher& publisher;

 private:
  // One page of a request being admitted.
  struct Need {
    enum Kind { kShare, kCopy, kLoad, kBlank } kind;
    int group, index;
    PageId page;  // What is shared or copied.
  };

  // Most of a hit is on the device, and needs only to be pinned.
  struct Needs {
    std::vector<std::vector<PageId>> at_hand{};  // By group: tables with gaps, if there are any.
    std::vector<Need> others{};
  };

  bool fits(const Promise& promise, const Needs& needs);
  Outcome place(Sequence& sequence, const Promise& promise, Needs&& needs, int committed,
                int capacity);
  void fill_tables(Sequence& sequence, Needs& needs, std::span<const PageId> fresh, int capacity);
  Outcome admit_hit(Sequence& sequence, const Promise& promise, const Hit& hit, bool steal);
  void count_reuse(Sequence& sequence, const Hit& hit, std::span<const Need> needs) const;
};

}  // namespace kvflow
