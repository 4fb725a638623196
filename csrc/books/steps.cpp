#include "books/steps.h"

namespace kvflow {
namespace {

using std::to_string;

[[noreturn]] void refuse(Rows rows, size_t row, const std::string& cause) {
  throw InvalidArgument(rows.size() > 1 ? "row " + to_string(row) + ": " + cause : cause);
}

[[noreturn]] void refuse_reserve(const Sequence& sequence, int count) {
  throw RequestTooLarge("cannot reserve " + to_string(count) + " tokens past the " +
                        to_string(sequence.committed) + " committed: the request's limit is " +
                        to_string(sequence.max_reserved) +
                        "; ask for more max_new_tokens when acquiring");
}

}  // namespace

inline void Steps::find_plain_ends(Sequence& sequence) const {
  const int block_tokens = layout.block_tokens;
  const int room = sequence.blocks * block_tokens - layout.extra_tokens;
  sequence.plain_reserves_end = sequence.snapshot_due ? 0 : std::min(room, sequence.max_reserved);
  sequence.plain_commits_end = 0;
  if (sequence.committed != sequence.known() || !sequence.filled || !sequence.state_exact ||
      sequence.dummy || layout.has_drafts || has_surplus(sequence))
    return;
  const int next_block = sequence.publishing ? (sequence.published + 1) * block_tokens : INT32_MAX;
  sequence.plain_commits_end =
      std::min(sequence.max_committed, std::min(next_block, sequence.next_stale) - 1);
}

void Steps::for_plain_rows(Rows rows, auto&& visit) const {
  auto other = others.begin();
  for (size_t row = 0; row < rows.size(); ++row) {
    if (other != others.end() && other->row == row)
      ++other;
    else
      visit(*rows[row]);
  }
}

Outcome Steps::reserve(Rows rows, std::span<const int> counts) {
  others.resize(rows.size());
  Other* other = others.data();
  for (size_t row = 0; row < rows.size(); ++row) {
    Sequence& sequence = *rows[row];
    const int start = sequence.committed;
    if (counts[row] == 1 && start == sequence.reserved && start < sequence.plain_reserves_end &&
        sequence.waits.empty()) [[likely]]
      sequence.reserved = start + 1, sequence.step = 1;
    else
      other++->row = row;
  }
  others.resize(other - others.data());
  auto undo = [&] {
    for_plain_rows(rows, [](Sequence& plain) { --plain.reserved, --plain.step; });
  };
  try {
    const Outcome outcome = reserve_others(rows, counts);
    if (outcome != Outcome::kDone) undo();
    return outcome;
  } catch (...) {
    undo();
    throw;
  }
}

Outcome Steps::reserve_others(Rows rows, std::span<const int> counts) {
  const int block_tokens = layout.block_tokens, extra_tokens = layout.extra_tokens;
  growing.clear();
  bool may_wait = false;
  for (const Other& other : others) {
    Sequence& sequence = *rows[other.row];
    const int count = counts[other.row];
    if (sequence.read_only) refuse(rows, other.row, "a prefetch cannot reserve");
    if (count > sequence.max_reserved - sequence.committed) refuse_reserve(sequence, count);
    may_wait |= sequence.snapshot_due | !sequence.waits.empty();
    const int end = std::min(sequence.committed + count + extra_tokens, sequence.max_reserved);
    if (const int lacking = end - sequence.blocks * block_tokens; lacking > 0) {
      growing.emplace_back(&sequence, lacking <= block_tokens ? 1 : layout.blocks_for(lacking));
      __builtin_prefetch(&sequence.holdings.front());
    }
  }
  bool busy = false;
  for (const Other& other : may_wait ? others : std::span<Other>()) {
    Sequence& sequence = *rows[other.row];
    if (sequence.snapshot_due) publisher.take_snapshot(sequence);
    sequence.snapshot_due = false;
    busy |= sequences.waiting(sequence);
  }
  if (Outcome outcome = grow(busy); outcome != Outcome::kDone) return outcome;
  for (const Other& other : others) {
    Sequence& sequence = *rows[other.row];
    sequence.step = counts[other.row];
    sequence.reserved = std::max(sequence.reserved, sequence.committed + sequence.step);
    find_plain_ends(sequence);
  }
  return Outcome::kDone;
}

// Gives the rows in `growing` their new blocks. If `busy`, only says whether there is room.
Outcome Steps::grow(bool busy) {
  if (growing.empty()) return busy ? Outcome::kBusy : Outcome::kDone;
  more.assign(layout.size(), 0);
  wanted.clear();
  for (int group : layout.block_groups) {
    wanted.push_back({group, 0});
    for (auto [sequence, blocks] : growing) {
      const Holding& holding = sequence->holdings[group];
      wanted.back().pages += blocks;
      more[group] += std::max<int64_t>(0, holding.count + blocks - holding.charged);
      __builtin_prefetch(holding.pages.data() + holding.pages.size(), 1);
      __builtin_prefetch(holding.slots.data() + holding.slots.size(), 1);
    }
  }
  if (std::ranges::max(more) > 0 && !pages.ledger.fits(more)) return Outcome::kNoRoom;
  if (busy) return Outcome::kBusy;

  for (int group = 0; group < layout.size(); ++group) pages.ledger.demand[group] += more[group];
  const bool allocated = allocator.allocate_readable(wanted, fresh);
  for (int group = 0; group < layout.size(); ++group) pages.ledger.demand[group] -= more[group];
  if (!allocated) return Outcome::kBusy;

  const PageId* next = fresh.data();
  for (int group : layout.block_groups) {
    for (auto [sequence, blocks] : growing) {
      Holding& holding = sequence->holdings[group];
      const size_t before = holding.pages.size();
      if (before + blocks > holding.pages.capacity()) holding.make_room(before + blocks);
      holding.pages.insert(holding.pages.end(), next, next + blocks);
      holding.slots.resize(before + blocks);
      for (Slot& slot : std::span(holding.slots).last(blocks)) slot = pages[*next++].slot;
      sequences.charge(*sequence, group, holding.count += blocks);
    }
  }
  for (auto [sequence, blocks] : growing) sequence->blocks += blocks;
  if (!fresh.empty()) allocator.work_ahead();
  return Outcome::kDone;
}

void Steps::check_commit(Rows rows, size_t row, int count, const Token* tokens) const {
  const Sequence& sequence = *rows[row];
  const int start = sequence.committed;
  if (count > sequence.reserved - start) {
    refuse(rows, row,
           "cannot commit " + to_string(count) + " tokens with " +
               to_string(sequence.reserved - start) + " reserved; reserve them first");
  }
  if (count > sequence.max_committed - start) {
    refuse(rows, row,
           "cannot commit past the " + to_string(sequence.max_committed) +
               " tokens of the prompt and max_new_tokens; ask for more when acquiring");
  }
  if (!tokens || !count || sequence.dummy) return;
  if (start > sequence.known())
    refuse(rows, row, "an earlier step still lacks its token ids; supply those first");
  const size_t overlap = std::min(count, sequence.known() - start);
  const Tokens given(tokens, overlap), prompt = Tokens(sequence.tokens).subspan(start, overlap);
  if (!overlap || given.data() == prompt.data() || same_tokens(given, prompt)) return;
  for (size_t i = 0; i < overlap; ++i) {
    if (given[i] == pages.tree.marks.original(prompt[i])) continue;
    refuse(rows, row,
           "the token for position " + to_string(start + i) +
               " is not the prompt's; commit the prompt in order, from reused_tokens on");
  }
}

// Returns whether this completes its prompt.
bool Steps::commit_row(Sequence& sequence, int count, const Token* tokens) {
  const int start = sequence.committed, end = start + count;
  if (tokens && count && !sequence.dummy) {
    for (int at = sequence.known(); at < end; ++at) sequence.tokens.push_back(tokens[at - start]);
  }
  sequence.state_exact = end == sequence.reserved && (count || sequence.state_exact);
  if (layout.has_drafts && count && end >= sequence.prompt_length)
    drop_drafts(sequence, start + sequence.step - end);
  const bool first_pass = count && (!start || !sequence.filled);
  sequence.committed = end;
  // What was reserved past the prompt and not committed was a rejected draft.
  sequence.reserved = std::max(end, std::min(sequence.reserved, sequence.prompt_length));
  sequence.step = sequence.reserved - end;
  sequence.filled |= count > 0;
  if (first_pass) publisher.publish_encoder(sequence);
  if (end >= (sequence.published + 1) * layout.block_tokens) publisher.publish_blocks(sequence);
  if (end >= sequence.next_stale || has_surplus(sequence)) drop_unneeded(sequence);
  if (start >= sequence.prompt_length || !count) return false;
  if (layout.has_state()) publisher.take_snapshot(sequence);
  return end >= sequence.prompt_length;
}

void Steps::commit_plain_rows(Rows rows, const int* counts, const Token* tokens) {
  others.resize(rows.size());
  Other* other = others.data();
  const int plain_count = tokens ? 1 : -1;
  for (size_t row = 0, next = 0; row < rows.size(); next += counts[row++]) {
    Sequence& sequence = *rows[row];
    const int end = sequence.committed + 1;
    if (counts[row] == plain_count && end <= sequence.plain_commits_end &&
        end == sequence.reserved && sequence.step == 1 &&
        sequence.tokens.size() != sequence.tokens.capacity()) [[likely]] {
      sequence.tokens.push_back(tokens[next]);
      sequence.committed = end, sequence.step = 0;
    } else {
      *other++ = {row, next};
      __builtin_prefetch(&pages.tree[sequence.tip], 1);
      __builtin_prefetch(sequence.holdings.data());
    }
  }
  others.resize(other - others.data());
}

std::vector<int> Steps::commit(Rows rows, std::span<const int> counts, const Token* tokens,
                               Ticket fence, bool publish) {
  commit_plain_rows(rows, counts.data(), tokens);
  auto own = [&](const Other& other) { return tokens ? tokens + other.first_token : nullptr; };
  try {
    for (const Other& other : others) check_commit(rows, other.row, counts[other.row], own(other));
  } catch (...) {
    for_plain_rows(rows, [](Sequence& plain) {
      --plain.committed, ++plain.step;
      plain.tokens.pop_back();
    });
    throw;
  }
  for (Sequence* sequence : fence != kNoTicket || !publish ? rows : Rows()) {
    if (fence != kNoTicket) sequence->fence = fence;
    sequence->publishing &= publish;
  }
  std::vector<int> prompts_done;
  for (const Other& other : others) {
    Sequence& sequence = *rows[other.row];
    if (commit_row(sequence, counts[other.row], own(other))) prompts_done.push_back(other.row);
    find_plain_ends(sequence);
  }
  return prompts_done;
}

void Steps::supply(Rows rows, std::span<const int> starts, std::span<const int> counts,
                   Tokens tokens) {
  for (size_t row = 0; row < rows.size(); ++row) {
    if (rows[row]->open && !rows[row]->dummy && counts[row] && starts[row] > rows[row]->known()) {
      refuse(rows, row, "an earlier step still lacks its token ids; supply those first");
    }
  }
  size_t offset = 0;
  for (size_t row = 0; row < rows.size(); offset += counts[row++]) {
    Sequence& sequence = *rows[row];
    int missing = std::min(counts[row], starts[row] + counts[row] - sequence.known());
    if (!sequence.open || sequence.dummy || missing <= 0) continue;
    Tokens added = tokens.subspan(offset, counts[row]).last(missing);
    sequence.tokens.insert(sequence.tokens.end(), added.begin(), added.end());
    // Publishing may swap pages, which must not happen under tables that a step has been given.
    if (sequence.running && sequence.reserved == sequence.committed)
      publisher.publish_blocks(sequence);
  }
}

// The state without the rejected tokens changes places with the one that has them all.
void Steps::drop_drafts(Sequence& sequence, int rejected) {
  if (rejected <= 0) return;
  sequence.state_exact = true;
  for (int group : layout.state_groups) {
    Holding& holding = sequence.holdings[group];
    if (rejected >= std::ssize(holding.pages)) {
      sequence.state_exact = false;
      continue;
    }
    std::swap(holding.pages[0], holding.pages[rejected]);
    std::swap(holding.slots[0], holding.slots[rejected]);
    holding.note_change(0, rejected + 1);
  }
}

void Steps::drop_unneeded(Sequence& sequence) {
  if (has_surplus(sequence))
    sequence.blocks = layout.blocks_for(sequence.reserved + layout.extra_tokens);
  const size_t blocks = sequence.blocks;
  const Position at = layout.at(sequence.committed);
  sequence.next_stale = INT32_MAX;
  for (int group : layout.block_groups) {
    Holding& holding = sequence.holdings[group];
    int before = holding.count;
    if (holding.pages.size() > blocks) holding.note_change(blocks, holding.pages.size());
    for (; holding.pages.size() > blocks; --holding.count) {
      sequences.unpin(sequence, {&holding.pages.back(), 1});
      holding.pages.pop_back();
      holding.slots.pop_back();
    }
    sequence.next_stale = std::min<int64_t>(sequence.next_stale, layout.kind(group).next_stale(at));
    BlockRange stale = layout.kind(group).stale(at);
    stale.begin = std::max(stale.begin, holding.stale_end);
    if (stale.begin < stale.end) {
      pages.policy->went_stale(sequence, group, stale);
      const auto passed = std::span(holding.pages).subspan(stale.begin, stale.end - stale.begin);
      sequences.unpin(sequence, passed);
      std::ranges::fill(passed, kNoPage);
      std::fill_n(&holding.slots[stale.begin], passed.size(), 0);
      holding.count -= passed.size();
      holding.stale_end = stale.end;
      holding.note_change(stale.begin, stale.end);
    }
    if (holding.count != before) sequences.charge(sequence, group, holding.count);
  }
}

}  // namespace kvflow
