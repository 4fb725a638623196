// Pages by key in a folder. Every method may be called from any thread.
//
// No I/O happens under the catalog's lock, so `contains`, `touch`, `discard`, `begin_clear` and
// `usage` stay quick while a disk hangs. Readers hold nothing: a page that is overwritten under
// one fails its checksum and is a miss.
#pragma once

#include <condition_variable>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "disk/buffers.h"
#include "disk/catalog.h"
#include "disk/files.h"
#include "disk/permit.h"

namespace kvflow::disk {

struct Usage {
  uint64_t capacity_bytes;
  uint64_t used_bytes;
  uint64_t pages;
  uint64_t evictions;
  double eviction_age_seconds;
  uint64_t errors;
  int last_error;  // an errno; EBADMSG for a wrong checksum
};

class Store {
 public:
  Store(const std::string& folder, uint64_t quota, uint64_t owner, bool direct);

  void contains(std::span<const Key> keys, bool* found);
  // Only notes the ranks, for whatever evicts next. True when `apply_touches` should be called.
  bool touch(std::span<const Key> keys, const uint64_t* ranks);
  void apply_touches();
  void discard(std::span<const Key> keys);

  // Each address is on a block boundary, with room up to the next one past its size, except in a
  // read with a permit. Once the permit is revoked, a write stores nothing more and a read throws.
  void read(const Batch& batch, bool* verified);
  // `epoch` is that of the moment the write was asked for: a clear since then voids it.
  void write(const Batch& batch, const uint64_t* ranks, bool pinned, uint32_t epoch, bool* stored);

  // Pinned pages stay readable.
  void set_owner(uint64_t owner);

  uint32_t epoch();
  // Hides the owner's unpinned pages at once. `finish_clear` makes that last.
  void begin_clear();
  void finish_clear();

  void resize(uint64_t quota);
  // Brings the index file up to date. Returns an errno if an outdated record is left in it.
  int flush();
  void close();

  Usage usage();
  bool direct() const { return files_.direct(); }

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool is_ours(const Page& page) const { return page.owner == owner_ || page.pinned; }
  bool is_void(const Page& page) const;
  Page* find_readable(const Key& key);
  Page* find_placement(const Key& key, uint64_t serial);
  void count_error(int error);
  template <typename Visit>
  void for_each_row(size_t count, Visit visit);
  template <typename Visit>
  void for_each_page(Visit visit);

  std::vector<size_t> read_rows(const Batch& batch, std::span<const size_t> rows, bool* verified);
  std::vector<size_t> write_rows(const Batch& batch, std::span<const size_t> rows,
                                 const uint64_t* ranks, bool pinned, uint32_t epoch, bool* stored);
  bool wait_for_writer(const Key& key);
  void shrink();
  void relocate(const Key& key);

  Files files_;
  Buffers buffers_;

  std::mutex touch_mutex_;
  std::vector<std::pair<Key, uint64_t>> touches_;

  std::mutex resize_mutex_;  // these four are taken in this order
  std::mutex apply_mutex_;
  std::mutex index_mutex_;
  std::mutex mutex_;
  std::condition_variable write_ended_;
  Catalog catalog_;
  uint64_t owner_;
  uint32_t epoch_ = 0;
  std::unordered_map<uint64_t, uint32_t> cleared_at_;  // by owner: the epoch that its clear began
  bool closed_ = false;
  uint64_t errors_ = 0;
  int last_error_ = 0;
};

}  // namespace kvflow::disk
