// The adaptive policy: the run of blocks that is worth least at its present age goes first.
#pragma once

#include "eviction/disk_lags.h"
#include "pages/directory.h"

namespace kvflow {

constexpr int kGrades = 1024;

// From 1 up, as the run is worth more. `yield` is log2 of the share of its bytes that count.
int grade_of(const History& history, const Run& run, float yield);

class Adaptive {
 public:
  explicit Adaptive(PageDirectory& pages);

  void insert(std::span<const PageId> ids, Tier tier);
  // And the pages linked between them.
  void erase(PageId first, PageId last, Tier tier);
  PageId victim(Tier tier);
  // Puts `id` at the back of `other`'s run.
  void move_behind(PageId id, PageId other, Tier tier);

  void allocated(std::span<const PageId> ids);
  void arrived(const Sequence& sequence);
  // `resume_points` are pages that it no longer holds, and that are about to be ranked anew.
  void leaving(const Sequence& sequence, std::span<const PageId> resume_points);

  DiskLags disk;

 private:
  using ShelfId = uint32_t;
  // The pages that running requests have let go of go last, and those of forgotten runs first.
  static constexpr ShelfId kRunning = 0, kForgotten = 1;

  // A run's unused pages. In each tier, shelves that have any are queued by grade.
  struct Shelf {
    Queue<PageId> pages[kTiers];
    Links<ShelfId> links[kTiers];
    uint16_t grade;
    float yield;  // Log2 of the share of its bytes that are not there only to resume from.
  };
  struct Order {
    LazyTable<PageId, ShelfId> filed;
    std::array<Queue<ShelfId>, kGrades> grades;
    int lowest = kGrades;  // No grade below it has a shelf.
  };

  ShelfId& shelf_of(RunId run) { return shelf_ids_[run - history_.first()]; }
  ShelfId spare_shelf();
  void queue(ShelfId id, Tier tier);
  void unqueue(ShelfId id, Tier tier);
  void regrade(RunId run);
  void file(std::span<const PageId> ids, Tier tier, ShelfId shelf);

  PageDirectory& pages_;
  History history_;
  Table<ShelfId, Shelf> shelves_;
  ShelfId shelf_end_ = kForgotten + 1;
  std::deque<ShelfId> shelf_ids_;  // Of each run in the history.
  LazyTable<PageId, ShelfId> homes_;
  Order orders_[kTiers];

  // The bytes of one block, and of what a hit needs besides its blocks.
  float block_bytes_ = 0, resume_bytes_ = 0;
};

}  // namespace kvflow
