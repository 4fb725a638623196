#include "books/steps.h"

namespace kvflow {
namespace {

using std::to_string;

[[noreturn]] void refuse(Rows rows, size_t row, const std::string& cause) {
  throw InvalidArgument(rows.size() > 1 ? "row " + to_string(row) + ": " + cause : cause);
}

}  // namespace

Outcome Steps::reserve(Rows rows, std::span<const int> counts) {
  for (size_t row = 0; row < rows.size(); ++row) {
    const Sequence& sequence = *rows[row];
    if (sequence.read_only) refuse(rows, row, "a prefetch cannot reserve");
    if (counts[row] > sequence.max_reserved - sequence.committed) {
      throw RequestTooLarge("cannot reserve " + to_string(counts[row]) + " tokens past the " +
                            to_string(sequence.committed) + " committed: the request's limit is " +
                            to_string(sequence.max_reserved) +
                            "; ask for more max_new_tokens when acquiring");
    }
  }
  std::vector<int> wanted;
  Promise more(layout.size());
  bool busy = false;
  auto blocks_missing = [&](const Sequence& sequence, int count) {
    int end = std::min(sequence.committed + count + layout.extra_tokens, sequence.max_reserved);
    return end <= sequence.blocks * layout.block_tokens ? 0
                                                        : layout.blocks_for(end) - sequence.blocks;
  };
  for (size_t row = 0; row < rows.size(); ++row) {
    Sequence& sequence = *rows[row];
    if (sequence.snapshot_due) {
      publisher.take_snapshot(sequence);
      sequence.snapshot_due = false;
    }
    busy |= !sequence.waits.empty() && sequences.waiting(sequence);
    int missing = blocks_missing(sequence, counts[row]);
    if (!missing) continue;
    for (int group : layout.block_groups) {
      const Holding& holding = sequence.holdings[group];
      wanted.insert(wanted.end(), missing, group);
      more[group] += std::max<int64_t>(0, holding.count + missing - holding.charged);
    }
  }
  if (std::ranges::max(more) > 0 && !pages.ledger.fits(more)) return Outcome::kNoRoom;
  if (busy) return Outcome::kBusy;

  std::vector<PageId> fresh;
  for (int group = 0; group < layout.size(); ++group) pages.ledger.demand[group] += more[group];
  bool allocated = allocator.allocate_readable(wanted, fresh);
  for (int group = 0; group < layout.size(); ++group) pages.ledger.demand[group] -= more[group];
  if (!allocated) return Outcome::kBusy;

  auto next = fresh.begin();
  for (size_t row = 0; row < rows.size(); ++row) {
    Sequence& sequence = *rows[row];
    sequence.step = counts[row];
    sequence.reserved = std::max(sequence.reserved, sequence.committed + counts[row]);
    int missing = blocks_missing(sequence, counts[row]);
    if (!missing) continue;
    sequence.blocks += missing;
    for (int group : layout.block_groups) {
      Holding& holding = sequence.holdings[group];
      for (; std::ssize(holding.pages) < sequence.blocks; ++holding.count, ++next) {
        holding.pages.push_back(*next);
        holding.slots.push_back(pages[*next].slot[kDevice]);
      }
      sequences.charge(sequence, group, holding.count);
    }
  }
  if (!fresh.empty()) allocator.work_ahead();
  return Outcome::kDone;
}

void Steps::check_commit(Rows rows, std::span<const int> counts, const Tokens* tokens) const {
  size_t offset = 0;
  for (size_t row = 0; row < rows.size(); offset += counts[row++]) {
    const Sequence& sequence = *rows[row];
    int start = sequence.committed, count = counts[row];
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
    if (!tokens || !count || sequence.dummy) continue;
    if (start > sequence.known())
      refuse(rows, row, "an earlier step still lacks its token ids; supply those first");
    __builtin_prefetch(sequence.tokens.data() + sequence.known(), 1);
    int overlap = std::min(count, sequence.known() - start);
    if (!overlap) continue;
    Tokens given = tokens->subspan(offset, overlap),
           prompt = Tokens(sequence.tokens).subspan(start, overlap);
    if (std::ranges::equal(given, prompt)) continue;
    for (int i = 0; i < overlap; ++i) {
      if (given[i] == pages.tree.marks.original(prompt[i])) continue;
      refuse(rows, row,
             "the token for position " + to_string(start + i) +
                 " is not the prompt's; commit the prompt in order, from reused_tokens on");
    }
  }
}

std::vector<int> Steps::commit(Rows rows, std::span<const int> counts, const Tokens* tokens,
                               Ticket fence, bool publish) {
  check_commit(rows, counts, tokens);
  std::vector<int> prompts_done;
  size_t offset = 0;
  for (size_t row = 0; row < rows.size(); offset += counts[row++]) {
    Sequence& sequence = *rows[row];
    int start = sequence.committed, end = start + counts[row];
    if (tokens && end > sequence.known() && !sequence.dummy) {
      Tokens added = tokens->subspan(offset, counts[row]).last(end - sequence.known());
      if (added.size() == 1)
        sequence.tokens.push_back(added[0]);
      else
        sequence.tokens.insert(sequence.tokens.end(), added.begin(), added.end());
    }
    sequence.state_exact = end == sequence.reserved && (end > start || sequence.state_exact);
    if (layout.has_drafts && start < end && end >= sequence.prompt_length)
      drop_drafts(sequence, start + sequence.step - end);
    const bool first_pass = start < end && (!start || !sequence.filled);
    sequence.committed = end;
    // What was reserved past the prompt and not committed was a rejected draft.
    sequence.reserved = std::max(end, std::min(sequence.reserved, sequence.prompt_length));
    sequence.step = sequence.reserved - end;
    if (fence != kNoTicket) sequence.fence = fence;
    sequence.filled |= end > start;
    sequence.publishing &= publish;
    if (first_pass) publisher.publish_encoder(sequence);
    if (end >= (sequence.published + 1) * layout.block_tokens) publisher.publish_blocks(sequence);
    bool surplus =
        sequence.reserved + layout.extra_tokens <= (sequence.blocks - 1) * layout.block_tokens;
    if (surplus || layout.goes_stale) drop_unneeded(sequence);
    if (start >= sequence.prompt_length || start == end) continue;
    if (end >= sequence.prompt_length) prompts_done.push_back(row);
    if (layout.has_state()) publisher.take_snapshot(sequence);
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
  sequence.blocks =
      std::min(sequence.blocks, layout.blocks_for(sequence.reserved + layout.extra_tokens));
  const size_t blocks = sequence.blocks;
  for (int group : layout.block_groups) {
    Holding& holding = sequence.holdings[group];
    int before = holding.count;
    if (holding.pages.size() > blocks) holding.note_change(blocks, holding.pages.size());
    for (; holding.pages.size() > blocks; --holding.count) {
      sequences.unpin(sequence, holding.pages.back());
      holding.pages.pop_back();
      holding.slots.pop_back();
    }
    BlockRange stale = layout.kind(group).stale(layout.at(sequence.committed));
    stale.begin = std::max(stale.begin, holding.stale_end);
    if (stale.begin < stale.end) {
      pages.policy->went_stale(sequence, group, stale);
      for (int block = stale.begin; block < stale.end; ++block, --holding.count) {
        sequences.unpin(sequence, std::exchange(holding.pages[block], kNoPage));
        holding.slots[block] = 0;
      }
      holding.stale_end = stale.end;
      holding.note_change(stale.begin, stale.end);
    }
    if (holding.count != before) sequences.charge(sequence, group, holding.count);
  }
}

}  // namespace kvflow
