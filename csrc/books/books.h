// Everything that happens to a request's pages. Each call is all or nothing, and none waits.
#pragma once

#include "books/match.h"

namespace kvflow {

using Promise = std::vector<int64_t>;  // Pages by group, from kvflow.layout.capacity.

struct MediaItem {
  int start;
  Key digest;
};

struct PageRange {
  Key key;
  int64_t offset, bytes;
};

// A reserve that reaches past what the request may ever hold.
struct PastLimit {
  size_t row;
  int count;
};

class Books {
 public:
  explicit Books(const Settings& settings);

  // books.cpp
  std::shared_ptr<Sequence> open(std::string scope, std::vector<Token> prompt,
                                 std::span<const MediaItem> media, int max_committed,
                                 int max_reserved);
  // Publishes the tail and gives everything back. Its fence and its copies must have ended.
  void release(Sequence& sequence);
  // Gives its pages and its promise back, and keeps its tokens and position.
  void vacate(Sequence& sequence);
  // The same, and goes back to the start, so that it can be matched again.
  void restart(Sequence& sequence);
  // Changes the promise, if it shrinks or fits.
  Outcome promise(Sequence& sequence, const Promise& promise);
  bool waiting(Sequence& sequence);
  void await_fence(Sequence& sequence, Ticket ticket);
  // Whether it is waiting, or its last forward pass still runs.
  bool busy(Sequence& sequence);
  bool damaged(Sequence& sequence);
  int probe(const Sequence& sequence, int limit) const;
  // Returns the tokens cached. With `raise_only`, higher priorities stay.
  int keep(const Sequence& sequence, uint8_t priority, bool raise_only);
  void clear();

  // admit.cpp
  // Matches up to `limit` tokens, pins the hit and starts its copies.
  Outcome admit(Sequence& sequence, const Promise& promise, int limit);
  // Gives it fresh pages for the position that it is at, for someone else to fill.
  Outcome admit_blank(Sequence& sequence, const Promise& promise);
  Outcome admit_fork(Sequence& child, Sequence& parent, const Promise& promise);
  Outcome admit_from_host(Sequence& sequence, const Promise& promise);
  // Its copies and loads have ended well.
  void arrive(Sequence& sequence, bool filled);
  // Some of its loads from a store failed: it forgets those, and publishes the blocks before them.
  void salvage(Sequence& sequence, std::span<const bool> loaded);
  // Holds its pages on the device until the ticket is finished. If `awaited`, it waits for that.
  Ticket hold_pages(Sequence& sequence, bool awaited);
  bool start_spill(Sequence& sequence);
  // Done: it now lives on the host. No room: a write failed, and it stays on the device.
  Outcome finish_spill(Sequence& sequence);
  void cancel_spill(Sequence& sequence);

  // step.cpp
  Outcome reserve(Rows rows, std::span<const int> counts);
  // Without `tokens`, positions advance and the ids follow in `supply`.
  void check_commit(Rows rows, std::span<const int> counts, const Tokens* tokens) const;
  // Returns the rows whose prompt this completed.
  std::vector<int> commit(Rows rows, std::span<const int> counts, const Tokens* tokens,
                          Ticket fence, bool publish);
  void supply(Rows rows, std::span<const int> starts, std::span<const int> counts, Tokens tokens);
  // Where a chunk should end for a snapshot to pay, or 0.
  int snapshot_position(const Sequence& sequence) const;

  // keys.cpp
  // The keys of the first `blocks` blocks, by block and then group.
  std::vector<Key> block_keys(Sequence& sequence, int blocks) const;
  std::vector<PageRange> pages_to_load(Sequence& sequence) const;
  // The pages of the first `tokens` tokens, under keys made from `secret`.
  std::vector<PageRange> own_pages(Sequence& sequence, const std::string& secret, int tokens) const;
  Key page_key(PageId id) const;
  // A digest of the scope and the committed tokens.
  Key fingerprint(Sequence& sequence) const;

  void audit() const;

  const int block_tokens, extra_tokens;
  Pages pages;
  int64_t shortfall = 0;  // The slabs that the latest kNoRoom lacked.

 private:
  // One page of a request being admitted.
  struct Need {
    enum Kind { kShare, kCopy, kBlank } kind;
    int group, block;
    PageId page;  // What is shared or copied.
  };

  int groups() const { return static_cast<int>(pages.groups.size()); }
  int blocks_for(int tokens) const { return static_cast<int>(ceil_div(tokens, block_tokens)); }
  // Visits the group and block of each page that a request at this position has.
  void for_live_blocks(int committed, int capacity, auto&& visit) const {
    for (int group = 0; group < groups(); ++group) {
      const Group& kind = pages.groups[group];
      BlockRange stale = kind.stale(committed, block_tokens);
      int blocks = kind.recurrent ? 1 : blocks_for(capacity);
      for (int block = 0; block < std::min(stale.begin, blocks); ++block) visit(group, block);
      for (int block = stale.end; block < blocks; ++block) visit(group, block);
    }
  }
  // Visits each page, tail first.
  void for_pages(const Sequence& sequence, auto&& visit) const {
    size_t blocks = 0;
    for (int group = 0; group < groups(); ++group) {
      const auto& held = sequence.holdings[group].pages;
      if (!pages.groups[group].recurrent)
        blocks = held.size();
      else if (!held.empty())
        visit(held[0]);
    }
    while (blocks--) {
      for (int group : attention_groups_) {
        if (PageId id = sequence.holdings[group].pages[blocks]; id != kNoPage) visit(id);
      }
    }
  }

  void charge(Sequence& sequence, int group, int64_t pages_held);
  void set_tip(Sequence& sequence, NodeId tip);
  void wait_for(Sequence& sequence, Ticket ticket);
  void leave_device(Sequence& sequence);
  void drop_holds(Sequence& sequence);

  bool fits(const Promise& promise, std::span<const Need> needs);
  Outcome place(Sequence& sequence, const Promise& promise, std::span<const Need> needs,
                int committed, int capacity);
  Outcome admit_hit(Sequence& sequence, const Promise& promise, const Hit& hit, bool steal);
  void count_reuse(Sequence& sequence, const Hit& hit, std::span<const Need> needs) const;
  bool allocate_all(std::span<const int> wanted_groups, std::vector<PageId>& fresh);

  void publish_blocks(Sequence& sequence, int max_blocks = INT32_MAX);
  NodeId find_or_add(NodeId parent, Tokens tokens);
  void publish_tail(Sequence& sequence);
  void take_snapshot(Sequence& sequence);
  void drop_unneeded(Sequence& sequence);
  void extend_keys(Sequence& sequence, int blocks) const;

  std::vector<int> attention_groups_, recurrent_groups_;
  std::vector<std::shared_ptr<Sequence>> sequences_;
  bool windows_ = false;
  uint64_t serials_ = 0;
};

}  // namespace kvflow
