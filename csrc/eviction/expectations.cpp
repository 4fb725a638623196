#include "eviction/expectations.h"

#include <ranges>
#include <utility>

namespace kvflow {
namespace {

constexpr size_t kMostReturns = 4096;

Tokens prompt_of(const Sequence& sequence) {
  return Tokens(sequence.tokens).first(std::min(sequence.prompt_length, sequence.known()));
}

}  // namespace

bool Expectations::ByPrompt::operator()(const Sequence* a, const Sequence* b) const {
  if (auto order = a->scope <=> b->scope; order != 0) return order < 0;
  Tokens left = prompt_of(*a), right = prompt_of(*b);
  const size_t same = common_length(left, right);
  if (same < left.size() && same < right.size()) return left[same] < right[same];
  return std::pair(left.size(), a->serial) < std::pair(right.size(), b->serial);
}

void Expectations::claim_hit(const Sequence& sequence) {
  const auto [tokens, nodes] = find_(sequence);
  Claim claim;
  const Layout& layout = pages_.layout;
  for (int group = 0; group < layout.size(); ++group) {
    const BlockRange stale = layout.kind(group).stale(layout.at(tokens));
    const int first = std::max(0, layout.kind(group).first_block(layout.at(tokens)));
    for (int block = first; block < std::ssize(nodes); ++block) {
      PageId id = stale.contains(block) ? kNoPage : pages_.tree.page(nodes[block], group);
      if (id != kNoPage) claim.pages.push_back(id);
    }
  }
  std::ranges::reverse(claim.pages);
  ranking_.claim(claim, kWaitingRequest, sequence.serial);
  std::swap(claim, Notes::of(sequence).claim);
  ranking_.release(claim, kWaitingRequest);
}

void Expectations::settle() {
  while (!deadlines_.empty() && deadlines_.begin()->first <= pages_.now)
    forget_return(deadlines_.begin()->second);
  for (auto next = unclaimed_.begin(); next != unclaimed_.end();) {
    const Sequence& sequence = *next->second;
    // With a tip, it is being admitted and has pinned its hit. The attempt may yet fail.
    if (sequence.tip != kNoNode && sequence.residence == Residence::kNowhere) {
      ++next;
      continue;
    }
    next = unclaimed_.erase(next);
    if (sequence.tokens.empty() || sequence.committed || sequence.residence != Residence::kNowhere)
      continue;
    if (!std::exchange(Notes::of(sequence).waiting, true)) waiting_.insert(&sequence);
    claim_hit(sequence);
  }
}

void Expectations::stop_waiting(const Sequence& sequence) {
  unclaimed_.erase(sequence.serial);
  Notes& notes = Notes::of(sequence);
  if (!std::exchange(notes.waiting, false)) return;
  waiting_.erase(&sequence);
  ranking_.release(notes.claim, kWaitingRequest);
}

void Expectations::forget_return(uint64_t serial) {
  auto found = returns_.extract(serial);
  if (!found) return;
  deadlines_.erase({found.mapped().deadline, serial});
  ranking_.release(found.mapped().claim, kConversation);
}

void Expectations::arrived(const Sequence& sequence) {
  stop_waiting(sequence);
  if (returns_.empty() || sequence.tip == kNoNode) return;
  for (PageId id : pages_.tree.pages(sequence.tip)) {
    auto found = returns_.find(ranking_.sole_claim(id, kConversation));
    if (found != returns_.end() && 2 * sequence.published > found->second.blocks)
      return forget_return(found->first);
  }
}

void Expectations::leaving(const Sequence& sequence, std::span<const PageId> resume_points) {
  // The waiting prompts that share most with this one lie next to it.
  auto after = waiting_.lower_bound(&sequence);
  if (after != waiting_.end()) opened(**after);
  if (after != waiting_.begin()) opened(**std::prev(after));

  const float seconds = Notes::of(sequence).returns_within.value_or(0);
  if (!seconds || sequence.open || sequence.tip == kNoNode) return;
  if (returns_.size() == kMostReturns) forget_return(deadlines_.begin()->second);
  Return& expected = returns_[++returns_made_];
  expected = {{{resume_points.begin(), resume_points.end()}},
              pages_.now + seconds,
              sequence.prompt_length / pages_.layout.block_tokens};
  sequence.for_pages(pages_.layout, [&](PageId id) { expected.claim.pages.push_back(id); });
  deadlines_.emplace(expected.deadline, returns_made_);
  ranking_.claim(expected.claim, kConversation, returns_made_);
}

}  // namespace kvflow
