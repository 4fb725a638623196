#include "eviction/adaptive.h"

#include <cmath>
#include <utility>

namespace kvflow {
namespace {

constexpr int kBins = ReturnModel::kBins;
constexpr float kGradesPerOctave = 8, kFirstWorth = -12;
// With no evidence, each bin of age costs this many octaves of worth, which leaves LRU's order.
constexpr float kDoubt = 2;

}  // namespace

Adaptive::Adaptive(PageDirectory& pages)
    : disk(pages), pages_(pages), history_(pages.layout.block_tokens) {
  for (const Group& group : pages.layout.groups) {
    int resume_pages = group.state() ? 1 : pages.layout.blocks_for(group.kind->reach());
    (group.full() ? block_bytes_ : resume_bytes_) += group.page_bytes * std::max(resume_pages, 1);
  }
  homes_.prepare(pages.prepared_pages);
  orders_[kDevice].filed.prepare(pages.prepared_pages);
  shelves_.cover(kForgotten);
  shelves_[kRunning] = shelves_[kForgotten] = {};
}

int grade_of(const History& history, const Run& run, float yield) {
  if (!history.current(run)) return 1 + kBins - run.bin;
  const float confidence = history.model().confidence();
  float worth = confidence ? history.model().worth(run.traits, run.bin) + yield : kFirstWorth;
  worth -= kDoubt * (1 - confidence) * run.bin;
  return std::clamp<int>(kGrades - 1 + kGradesPerOctave * worth, kBins + 2, kGrades - 1);
}

void Adaptive::queue(ShelfId id, Tier tier) {
  Order& order = orders_[tier];
  int grade = shelves_[id].grade;
  order.grades[grade].push(id, [&](ShelfId at) -> auto& { return shelves_[at].links[tier]; });
  order.lowest = std::min(order.lowest, grade);
}

void Adaptive::unqueue(ShelfId id, Tier tier) {
  orders_[tier].grades[shelves_[id].grade].erase(
      id, [&](ShelfId at) -> auto& { return shelves_[at].links[tier]; });
}

void Adaptive::regrade(RunId run) {
  const ShelfId id = shelf_of(run);
  Shelf& shelf = shelves_[id];
  for (Tier tier : {kDevice, kHost}) {
    if (!shelf.pages[tier].empty()) unqueue(id, tier);
  }
  shelf.grade = grade_of(history_, history_[run], shelf.yield);
  for (Tier tier : {kDevice, kHost}) {
    if (!shelf.pages[tier].empty()) queue(id, tier);
  }
}

void Adaptive::file(std::span<const PageId> ids, Tier tier, ShelfId shelf) {
  Queue<PageId>& pages = shelves_[shelf].pages[tier];
  if (pages.empty() && shelf != kRunning) queue(shelf, tier);
  pages.push(ids, pages_.links(tier));
  orders_[tier].filed.set(ids, shelf, PageId{pages_.id_end()});
}

void Adaptive::insert(std::span<const PageId> ids, Tier tier) {
  for (auto begin = ids.begin(), end = begin; begin != ids.end(); begin = end) {
    const ShelfId shelf = homes_.get(*begin);
    while (++end != ids.end() && homes_.get(*end) == shelf) continue;
    file({begin, end}, tier, shelf);
  }
}

void Adaptive::erase(PageId first, PageId last, Tier tier) {
  const TierLinks links = pages_.links(tier);
  // The middle of a run needs no shelf.
  if (links(first).previous != kNoPage && links(last).next != kNoPage)
    return Queue<PageId>().erase(first, last, links);
  const ShelfId shelf = orders_[tier].filed[first];
  Queue<PageId>& pages = shelves_[shelf].pages[tier];
  pages.erase(first, last, links);
  if (pages.empty() && shelf != kRunning) unqueue(shelf, tier);
}

PageId Adaptive::victim(Tier tier) {
  Order& order = orders_[tier];
  while (order.lowest < kGrades && order.grades[order.lowest].empty()) ++order.lowest;
  ShelfId shelf = order.lowest < kGrades ? order.grades[order.lowest].front : kRunning;
  return shelves_[shelf].pages[tier].front;
}

void Adaptive::move_behind(PageId id, PageId other, Tier tier) {
  erase(id, id, tier);
  file({&id, 1}, tier, homes_[id] = orders_[tier].filed[other]);
}

void Adaptive::allocated(std::span<const PageId> ids) {
  homes_.set(ids, kRunning, PageId{pages_.id_end()});
}

void Adaptive::arrived(const Sequence& sequence) {
  Notes& notes = Notes::of(sequence);
  // A request that resumes after a preemption is not a prefix returning.
  if (!notes.visit.runs.empty()) return;
  float bytes = disk.bytes;
  for (const Pool& pool : pages_.pools) bytes += pool.bound() * pool.slab_bytes();
  history_.serve(bytes / (block_bytes_ ? block_bytes_ : pages_.layout.groups[0].page_bytes));
  history_.arrive(sequence, notes.visit);
  if (disk.bytes) disk.plan(history_, notes);
}

// A new run takes over the shelf of the oldest, once the history is full.
Adaptive::ShelfId Adaptive::spare_shelf() {
  if (!history_.overflows()) {
    shelves_.cover(shelf_end_);
    shelves_[shelf_end_] = {};
    return shelf_end_++;
  }
  const ShelfId shelf = shelf_ids_.front();
  shelf_ids_.pop_front();
  history_.forget_oldest();
  for (Tier tier : {kDevice, kHost}) {
    for (PageId id; (id = shelves_[shelf].pages[tier].front) != kNoPage;) {
      erase(id, id, tier);
      file({&id, 1}, tier, homes_[id] = kForgotten);
    }
  }
  return shelf;
}

void Adaptive::leaving(const Sequence& sequence, std::span<const PageId> resume_points) {
  arrived(sequence);
  const RunId first = history_.end();
  history_.leave(sequence, Notes::of(sequence).visit);
  for (RunId run = first; run != history_.end(); ++run) {
    const ShelfId shelf = shelf_ids_.emplace_back(spare_shelf());
    const int begin = history_[run].begin, end = run == first ? INT32_MAX : history_[run].end;
    const float bytes = block_bytes_ * (history_[first].end + 1);
    shelves_[shelf].yield = resume_bytes_ && bytes ? std::log2(bytes / (bytes + resume_bytes_)) : 0;
    regrade(run);
    for (int group = 0; group < pages_.layout.size(); ++group) {
      const auto& held = sequence.holdings[group].pages;
      // A state goes with the last block, and an encoder's output with the first.
      const Group& kind = pages_.layout.groups[group];
      if ((kind.state() && run != first) || (kind.encoded() && begin)) continue;
      const int last = kind.encoded() ? held.size() : std::min<int>(end, held.size());
      if (const int at = kind.state() ? 0 : begin; at < last)
        homes_.set(std::span(held).subspan(at, last - at), shelf, PageId{pages_.id_end()});
    }
    for (PageId id : resume_points) {
      if (BlockRange{begin, end}.contains(pages_.tree[pages_[id].node].depth - 1))
        homes_[id] = shelf;
    }
  }
  history_.tick([this](RunId run) { regrade(run); });
}

}  // namespace kvflow
