// The open sequences: what each is promised and waits for, and how it leaves the device.
#pragma once

#include "books/sequence_memory.h"
#include "pages/allocator.h"

namespace kvflow {

using Promise = std::vector<int64_t>;  // Pages by group, from kvflow.layout.capacity.

struct MediaItem {
  int start;
  std::string label;  // Its length as four bytes, and then its digest.
};

struct Sequences {
  std::shared_ptr<Sequence> open(std::string scope, TokenList prompt,
                                 std::span<const MediaItem> media, int max_committed,
                                 int max_reserved);
  // Gives its pages and its promise back, and keeps its tokens and position.
  void vacate(Sequence& sequence);
  // The same, and goes back to the start, so that it can be matched again.
  void restart(Sequence& sequence);
  // The same, for good.
  void close(Sequence& sequence);

  // Changes the promise, if it shrinks or fits.
  Outcome promise(Sequence& sequence, const Promise& promise);
  void charge(Sequence& sequence, int group, int64_t pages_held);
  void drop_promise(Sequence& sequence);
  void set_tip(Sequence& sequence, NodeId tip);
  // No slot is reused before the sequence's latest forward pass ends. `ids` are overwritten.
  void unpin(const Sequence& sequence, std::span<PageId> ids) {
    transfers.hold(ids, sequence.fence);
    pages.unpin(ids);
  }

  void wait_for(Sequence& sequence, Ticket ticket);
  // Unlike `wait_for`, even for its own forward pass.
  void await_fence(Sequence& sequence, Ticket ticket);
  // Holds its pages on the device until the ticket is finished. If `awaited`, it waits for that.
  Ticket hold_pages(Sequence& sequence, bool awaited);
  // A transfer that it is waiting for, or none.
  Ticket awaited(Sequence& sequence);
  bool waiting(Sequence& sequence) { return awaited(sequence) != kNoTicket; }
  // The same, or else its last forward pass if that still runs.
  Ticket busy(Sequence& sequence);
  bool damaged(Sequence& sequence);

  // Whether it has a slot past the tier's limit.
  bool in_the_way(const Sequence& sequence, Tier tier) const;
  bool start_spill(Sequence& sequence);
  // Done: it now lives on the host. No room: a write failed, and it stays on the device.
  Outcome finish_spill(Sequence& sequence);
  void cancel_spill(Sequence& sequence);
  void unpin_on_host(Sequence& sequence);

  const Layout& layout;
  PageDirectory& pages;
  Transfers& transfers;
  Allocator& allocator;
  std::vector<std::shared_ptr<Sequence>> all{};
  uint64_t opened = 0;
  SpareTokenLists spare_tokens{};
  std::vector<PageId> listed{};  // Scratch.

 private:
  std::span<PageId> pages_of(const Sequence& sequence);
  void leave_device(Sequence& sequence);
};

}  // namespace kvflow
