#include "books/sequences.h"

#include <ranges>

namespace kvflow {
namespace {

std::shared_ptr<Sequence> new_sequence() {
#ifdef __SANITIZE_ADDRESS__
  return std::make_shared<Sequence>();
#else
  static auto& memory = *new RecordMemory;
  return std::allocate_shared<Sequence>(std::pmr::polymorphic_allocator<Sequence>(&memory));
#endif
}

}  // namespace

std::shared_ptr<Sequence> Sequences::open(std::string scope, TokenList prompt,
                                          std::span<const MediaItem> media, int max_committed,
                                          int max_reserved) {
  int last_start = -1;
  for (const MediaItem& item : media) {
    if (item.start <= std::exchange(last_start, item.start) || item.start >= std::ssize(prompt)) {
      throw InvalidArgument("media items must start inside the prompt, each at a token of its own");
    }
  }
  for (const MediaItem& item : media)
    prompt[item.start] = pages.tree.marks.intern(prompt[item.start], item.label);
  auto sequence = new_sequence();
  sequence->serial = ++opened;
  sequence->index = all.size();
  sequence->scope = std::move(scope);
  sequence->tokens = std::move(prompt);
  sequence->prompt_length = sequence->known();
  sequence->max_committed = max_committed;
  sequence->max_reserved = max_reserved;
  sequence->holdings.resize(layout.size());
  pages.policy->opened(*sequence);
  return all.emplace_back(std::move(sequence));
}

void Sequences::charge(Sequence& sequence, int group, int64_t pages_held) {
  Holding& holding = sequence.holdings[group];
  int64_t charged = std::max(holding.promised, pages_held);
  pages.ledger.demand[group] += charged - std::exchange(holding.charged, charged);
}

void Sequences::drop_promise(Sequence& sequence) {
  for (int group = 0; group < layout.size(); ++group) {
    sequence.holdings[group].promised = 0;
    charge(sequence, group, 0);
  }
}

Outcome Sequences::promise(Sequence& sequence, const Promise& promise) {
  Promise more(layout.size());
  for (int group = 0; group < layout.size(); ++group) {
    const Holding& holding = sequence.holdings[group];
    more[group] = std::max<int64_t>(promise.at(group), holding.count) - holding.charged;
  }
  if (std::ranges::max(more) > 0 && !pages.ledger.fits(more)) return Outcome::kNoRoom;
  for (int group = 0; group < layout.size(); ++group) {
    sequence.holdings[group].promised = promise[group];
    charge(sequence, group, sequence.holdings[group].count);
  }
  return Outcome::kDone;
}

void Sequences::set_tip(Sequence& sequence, NodeId tip) {
  if (tip != kNoNode) ++pages.tree[tip].sequences;
  sequence.published = tip == kNoNode ? 0 : pages.tree[tip].depth;
  NodeId old = std::exchange(sequence.tip, tip);
  if (old == kNoNode) return;
  --pages.tree[old].sequences;
  pages.trim(old);
}

void Sequences::wait_for(Sequence& sequence, Ticket ticket) {
  if (ticket == kNoTicket || (!sequence.waits.empty() && sequence.waits.back() == ticket)) return;
  if (ticket != sequence.fence && transfers.running(ticket)) sequence.waits.push_back(ticket);
}

Ticket Sequences::awaited(Sequence& sequence) {
  while (!sequence.waits.empty() && !transfers.running(sequence.waits.back()))
    sequence.waits.pop_back();
  return sequence.waits.empty() ? kNoTicket : sequence.waits.back();
}

Ticket Sequences::busy(Sequence& sequence) {
  if (waiting(sequence)) return sequence.waits.back();
  return transfers.running(sequence.fence) ? sequence.fence : kNoTicket;
}

void Sequences::await_fence(Sequence& sequence, Ticket ticket) {
  if (transfers.running(ticket)) sequence.waits.push_back(ticket);
}

std::span<PageId> Sequences::pages_of(const Sequence& sequence) {
  size_t count = 0;
  for (const Holding& holding : sequence.holdings) count += holding.count;
  if (listed.size() < count) listed.resize(count);
  PageId* next = listed.data();
  sequence.for_pages(layout, [&](PageId id) { *next++ = id; });
  return {listed.data(), next};
}

Ticket Sequences::hold_pages(Sequence& sequence, bool awaited) {
  Ticket ticket = transfers.open_fence();
  if (awaited) await_fence(sequence, ticket);
  if (sequence.residence == Residence::kDevice) transfers.hold(pages_of(sequence), ticket);
  return ticket;
}

bool Sequences::damaged(Sequence& sequence) {
  if (sequence.failures_seen == transfers.failures()) return false;
  bool lost = false;
  sequence.for_pages(layout, [&](PageId id) { lost |= pages[id].lost; });
  if (!lost) sequence.failures_seen = transfers.failures();
  return lost;
}

void Sequences::unpin_on_host(Sequence& sequence) {
  if (std::exchange(sequence.pinned_on_host, false))
    sequence.for_pages(layout, [&](PageId id) { pages.pin_on_host(id, -1); });
}

void Sequences::leave_device(Sequence& sequence) {
  if (!sequence.filled && (sequence.blank || !sequence.to_load.empty())) {
    // Whatever was filling its own pages may have torn them.
    sequence.for_pages(layout, [&](PageId id) { pages[id].foreign |= pages[id].node == kNoNode; });
  }
  pages.policy->leaving(sequence);
  for (NodeId node : sequence.snapshots | std::views::reverse) {
    for (int group : layout.state_groups) {
      if (PageId id = pages.tree.page(node, group); id != kNoPage) pages.touch(id);
    }
  }
  unpin(sequence, pages_of(sequence));
  drop_promise(sequence);
  sequence.snapshot_due = false;
}

void Sequences::vacate(Sequence& sequence) {
  // The caller of a mere lookup starts no copies, so none may be queued for it.
  bool had_pages = sequence.residence != Residence::kNowhere;
  if (sequence.residence == Residence::kDevice) leave_device(sequence);
  unpin_on_host(sequence);
  for (Holding& holding : sequence.holdings) {
    holding.note_change(0, holding.pages.size());
    holding.pages.clear();
    holding.slots.clear();
    holding.count = holding.stale_end = 0;
  }
  sequence.residence = Residence::kNowhere;
  sequence.blocks = 0;
  sequence.snapshots.clear();
  sequence.waits.clear();
  sequence.to_load.clear();
  set_tip(sequence, kNoNode);
  if (had_pages) allocator.work_ahead();
}

void Sequences::restart(Sequence& sequence) {
  vacate(sequence);
  sequence.committed = sequence.reserved = sequence.step = 0;
  sequence.state_exact = true;
  sequence.encoder.reused = false;
}

void Sequences::close(Sequence& sequence) {
  sequence.open = false;
  sequence.set_running(false);
  vacate(sequence);
  pages.policy->closed(sequence);
  pages.tree.marks.release(
      Tokens(sequence.tokens).first(std::min(sequence.prompt_length, sequence.known())));
  // The caller may keep its handle for long after.
  spare_tokens.give_back(std::exchange(sequence.tokens, {}));
  sequence.keys = std::vector<Key>();
  sequence.page_keys = std::vector<Key>();
  sequence.notes.reset();
  sequence.stored = std::vector<uint8_t>();
  sequence.encoder_stored = std::vector<uint8_t>();
  for (Holding& holding : sequence.holdings) holding = {};
  size_t index = sequence.index;
  all.back()->index = index;
  std::swap(all[index], all.back());
  all.pop_back();
}

bool Sequences::in_the_way(const Sequence& sequence, Tier tier) const {
  const Pool& pool = pages.pools[tier];
  const int slabs = tier == kDevice ? pages.ledger.limit : pool.bound();
  bool found = false;
  sequence.for_pages(layout, [&](PageId id) {
    const Copy copy = pages.in(id, tier);
    found |= copy.exists() && pool.lies_past(slabs, pages[id].group, copy.slot);
  });
  return found;
}

bool Sequences::start_spill(Sequence& sequence) {
  if (!pages.has_host() || sequence.pinned_on_host || waiting(sequence)) return false;
  Promise more(layout.size());
  bool torn = false;
  sequence.for_pages(layout, [&](PageId id) {
    more[pages[id].group] += !pages[id].held_on_host;
    torn |= pages[id].write_void;
  });
  if (torn || !allocator.host_could_hold(more)) return false;
  sequence.for_pages(layout, [&](PageId id) { pages.pin_on_host(id, 1); });
  sequence.pinned_on_host = true;
  bool started = true;
  sequence.for_pages(layout, [&](PageId id) {
    started = started && (pages[id].hosted || allocator.write_to_host(id));
  });
  if (!started) cancel_spill(sequence);
  return started;
}

Outcome Sequences::finish_spill(Sequence& sequence) {
  bool writing = false, failed = false;
  sequence.for_pages(layout, [&](PageId id) {
    writing |= pages[id].writing;
    failed |= !pages[id].hosted;
  });
  if (failed) {
    cancel_spill(sequence);
    return Outcome::kNoRoom;
  }
  if (writing) return Outcome::kBusy;
  leave_device(sequence);
  sequence.residence = Residence::kHost;
  return Outcome::kDone;
}

void Sequences::cancel_spill(Sequence& sequence) {
  sequence.for_pages(layout, [&](PageId id) {
    if (pages[id].node == kNoNode && pages.in(id, kHost).users == 1)
      pages[id].write_void = pages[id].writing;
  });
  unpin_on_host(sequence);
}

}  // namespace kvflow
