// A sequence's beginning and end, and its place in the ledger.
#include "books/books.h"

#include <ranges>
#include <utility>

namespace kvflow {

Books::Books(const Settings& settings)
    : block_tokens(settings.block_tokens), extra_tokens(settings.extra_tokens), pages(settings) {
  for (int group = 0; group < groups(); ++group) {
    (pages.groups[group].recurrent ? recurrent_groups_ : attention_groups_).push_back(group);
    windows_ |= pages.groups[group].window > 0;
  }
}

std::shared_ptr<Sequence> Books::open(std::string scope, std::vector<Token> prompt,
                                      std::span<const MediaItem> media, int max_committed,
                                      int max_reserved) {
  int last_start = -1;
  for (const MediaItem& item : media) {
    if (item.start <= std::exchange(last_start, item.start) || item.start >= std::ssize(prompt)) {
      throw InvalidArgument("media items must start inside the prompt, each at a token of its own");
    }
  }
  for (const MediaItem& item : media)
    prompt[item.start] = pages.tree.marks.intern(prompt[item.start], item.digest);
  auto sequence = std::make_shared<Sequence>();
  sequence->serial = ++serials_;
  sequence->index = sequences_.size();
  sequence->scope = std::move(scope);
  sequence->tokens = std::move(prompt);
  sequence->prompt_length = sequence->known();
  sequence->max_committed = max_committed;
  sequence->max_reserved = max_reserved;
  sequence->holdings.resize(groups());
  return sequences_.emplace_back(std::move(sequence));
}

void Books::charge(Sequence& sequence, int group, int64_t pages_held) {
  Holding& holding = sequence.holdings[group];
  int64_t charged = std::max(holding.promised, pages_held);
  pages.ledger.demand[group] += charged - std::exchange(holding.charged, charged);
}

Outcome Books::promise(Sequence& sequence, const Promise& promise) {
  Promise more(groups());
  for (int group = 0; group < groups(); ++group) {
    const Holding& holding = sequence.holdings[group];
    more[group] = std::max<int64_t>(promise.at(group), holding.count) - holding.charged;
  }
  if (std::ranges::max(more) > 0 && (shortfall = -pages.ledger.slack(more)) > 0)
    return Outcome::kNoRoom;
  for (int group = 0; group < groups(); ++group) {
    sequence.holdings[group].promised = promise[group];
    charge(sequence, group, sequence.holdings[group].count);
  }
  return Outcome::kDone;
}

void Books::set_tip(Sequence& sequence, NodeId tip) {
  if (tip != kNoNode) ++pages.tree[tip].sequences;
  sequence.published = tip == kNoNode ? 0 : pages.tree[tip].depth;
  NodeId old = std::exchange(sequence.tip, tip);
  if (old == kNoNode) return;
  --pages.tree[old].sequences;
  pages.trim(old);
}

void Books::wait_for(Sequence& sequence, Ticket ticket) {
  if (ticket == kNoTicket || (!sequence.waits.empty() && sequence.waits.back() == ticket)) return;
  if (ticket != sequence.fence && pages.running(ticket)) sequence.waits.push_back(ticket);
}

bool Books::waiting(Sequence& sequence) {
  while (!sequence.waits.empty() && !pages.running(sequence.waits.back()))
    sequence.waits.pop_back();
  return !sequence.waits.empty();
}

void Books::await_fence(Sequence& sequence, Ticket ticket) {
  if (pages.running(ticket)) sequence.waits.push_back(ticket);
}

bool Books::busy(Sequence& sequence) { return waiting(sequence) || pages.running(sequence.fence); }

bool Books::damaged(Sequence& sequence) {
  if (sequence.failures_seen == pages.failures) return false;
  bool lost = false;
  for_pages(sequence, [&](PageId id) { lost |= pages[id].lost; });
  if (!lost) sequence.failures_seen = pages.failures;
  return lost;
}

void Books::drop_holds(Sequence& sequence) {
  if (std::exchange(sequence.holds_host, false))
    for_pages(sequence, [&](PageId id) { pages.unhold(id); });
}

void Books::leave_device(Sequence& sequence) {
  ++pages.tick;
  if (pages.adaptive) pages.adaptive->leave(sequence);
  for (NodeId node : sequence.snapshots | std::views::reverse) {
    for (int group : recurrent_groups_) {
      if (PageId id = pages.tree.page(node, group); id != kNoPage) pages.touch(id);
    }
  }
  for_pages(sequence, [&](PageId id) { pages.unpin(id, sequence.fence); });
  for (int group = 0; group < groups(); ++group) {
    sequence.holdings[group].promised = 0;
    charge(sequence, group, 0);
  }
  sequence.snapshot_due = false;
}

void Books::vacate(Sequence& sequence) {
  // The caller of a mere lookup starts no copies, so none may be queued for it.
  bool had_pages = sequence.residence != Residence::kNowhere;
  if (sequence.residence == Residence::kDevice) leave_device(sequence);
  drop_holds(sequence);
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
  if (had_pages) pages.write_ahead();
}

void Books::restart(Sequence& sequence) {
  vacate(sequence);
  sequence.committed = sequence.reserved = sequence.step = 0;
  sequence.state_exact = true;
}

void Books::release(Sequence& sequence) {
  if (!std::exchange(sequence.open, false)) return;
  sequence.running = false;
  if (sequence.residence == Residence::kDevice && !sequence.holds_host && !damaged(sequence)) {
    publish_blocks(sequence);
    publish_tail(sequence);
  }
  vacate(sequence);
  pages.tree.marks.release(
      Tokens(sequence.tokens).first(std::min(sequence.prompt_length, sequence.known())));
  // The caller may keep its handle for long after.
  sequence.tokens = std::vector<Token>();
  sequence.keys = std::vector<Key>();
  sequence.page_keys = std::vector<Key>();
  sequence.visits = {};
  sequence.stored = std::vector<uint8_t>();
  sequence.holdings = std::vector<Holding>(groups());
  size_t index = sequence.index;
  sequences_.back()->index = index;
  std::swap(sequences_[index], sequences_.back());
  sequences_.pop_back();
}

int Books::probe(const Sequence& sequence, int limit) const {
  return match(pages, block_tokens, sequence, limit).tokens;
}

int Books::keep(const Sequence& sequence, uint8_t priority, bool raise_only) {
  Hit hit = match(pages, block_tokens, sequence, sequence.known());
  if (hit.partial != kNoNode) hit.path.push_back(hit.partial);
  for (NodeId node : hit.path | std::views::reverse) {
    pages.set_priority(node, raise_only ? std::max(priority, pages.tree[node].priority) : priority);
  }
  return hit.tokens;
}

void Books::clear() {
  for (const auto& sequence : sequences_) {
    sequence->stored.clear();
    // What has been computed so far may belong to the old weights, and so does all that follows it.
    if (sequence->residence == Residence::kNowhere && !sequence->committed) continue;
    sequence->publishing = sequence->snapshot_due = false;
    sequence->tip = kNoNode;
    sequence->snapshots.clear();
  }
  pages.clear();
}

}  // namespace kvflow
