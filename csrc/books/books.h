// Everything that happens to requests' pages. Each call is all or nothing, and none waits.
#pragma once

#include "books/admission.h"
#include "books/key_chain.h"
#include "books/steps.h"

namespace kvflow {

struct Settings {
  int block_tokens;
  int extra_tokens;
  std::vector<Group> groups;
  Geometry device, host;
  int64_t write_ahead_bytes;
  bool stores;  // Whether there is a tier below the host.
  std::string eviction;
  bool zeroing = false;  // Whether the device has bytes that kernels read.
};

struct Books {
  explicit Books(const Settings& settings);

  // Publishes the tail and gives everything back. Its fence and its copies must have ended.
  void release(Sequence& sequence);
  int probe(const Sequence& sequence, int limit) const;
  // Returns the tokens cached. With `raise_only`, higher priorities stay.
  int keep(const Sequence& sequence, uint8_t priority, bool raise_only);
  void finish(Ticket ticket, bool succeeded);
  void clear();
  // Whether any copy, write or event awaits the caller.
  bool has_work() const {
    return transfers.has_queued() || !pages.write_queue.empty() || !pages.events.empty();
  }
  // Recounts everything from scratch. Nothing on the serving path calls this.
  void audit() const;

  // Padding rows write to the null page. Once they may have, no request's table names it.
  bool null_page_written = false;
  double epoch = 0;  // When `pages.now` was 0, on the caller's clock.

  // Each part uses only those above it.
  const Layout layout;
  PageDirectory pages;
  Transfers transfers{pages};
  Allocator allocator;
  KeyChain keys{layout, pages};
  Sequences sequences{layout, pages, transfers, allocator};
  Publisher publisher{layout, pages, transfers, allocator, sequences};
  Admission admission{layout, pages, transfers, allocator, sequences, publisher};
  Steps steps{layout, pages, allocator, sequences, publisher};
};

}  // namespace kvflow
