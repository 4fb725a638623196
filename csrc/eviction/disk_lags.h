// The disk ranks a page once, by its time of use, so that ranks outlast a restart. A run that is
// worth keeping for less long is set back by a lag, in seconds.
#pragma once

#include "eviction/notes.h"
#include "index/lazy_table.h"
#include "pages/directory.h"

namespace kvflow {

class DiskLags {
 public:
  explicit DiskLags(const PageDirectory& pages) : pages_(pages) {}

  void plan(const History& history, Notes& notes);
  // It never falls along a request.
  static float of_block(const Sequence& sequence, int block);

  int64_t bytes = 0;
  LazyTable<PageId, float> of_page;

 private:
  const PageDirectory& pages_;
  float last_arrival_ = 0, seconds_per_request_ = 0;
};

}  // namespace kvflow
