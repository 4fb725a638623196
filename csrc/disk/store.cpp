#include "disk/store.h"

#include <cerrno>
#include <chrono>
#include <numeric>
#include <thread>

namespace kvflow::disk {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kAnyRank = UINT64_MAX;
constexpr size_t kRowsPerLock = 128;
constexpr size_t kManyTouches = 1 << 13, kMostTouches = 1 << 20;
constexpr int kAttempts = 3;
constexpr auto kLongestWaitForWriter = 10s;
constexpr auto kTimeForRelocating = 2s;

struct alignas(kBlock) Block {
  uint8_t bytes[kBlock];
};

void add_segments(std::vector<Segment>& segments, const Fragments& fragments, uint8_t* memory,
                  size_t row) {
  for (const Fragment& fragment : fragments) {
    segments.push_back({fragment.start, fragment.blocks, memory, row});
    memory += fragment.blocks * kBlock;
  }
}

// Returns an errno, or 0, for each row.
std::vector<int> transfer(Files& files, Direction direction, std::vector<Segment>& segments,
                          size_t rows) {
  files.transfer(direction, segments);
  std::vector<int> errors(rows);
  for (const Segment& segment : segments) {
    if (segment.error) errors[segment.row] = segment.error;
  }
  return errors;
}

std::vector<size_t> all_rows(const Batch& batch) {
  std::vector<size_t> rows(batch.keys.size());
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

}  // namespace

Store::Store(const std::string& folder, uint64_t quota, uint64_t owner, bool direct)
    : files_(folder, direct), owner_(owner) {
  const uint64_t data_blocks = files_.data_blocks();
  // Pages ranked by a clock that ran ahead would otherwise keep every new one out.
  const uint64_t highest_rank = rank_of_now();
  catalog_.expect(files_.index_blocks() * kSlotsPerBlock);
  files_.scan_index([&](uint64_t slot, const Record& record) {
    catalog_.restore(slot, record, data_blocks, highest_rank);
  });
  catalog_.finish_restoring();
  catalog_.set_limits(Limits(quota));
  if (data_blocks > catalog_.limits().data_blocks ||
      files_.index_blocks() > catalog_.limits().index_blocks) {
    shrink();
  }
  flush();
}

// Long jobs let go of the lock now and then, because the event loop takes it too.
template <typename Visit>
void Store::for_each_row(size_t count, Visit visit) {
  for (size_t first = 0; first < count; first += kRowsPerLock) {
    Lock lock(mutex_);
    for (size_t i = first; i < std::min(count, first + kRowsPerLock); ++i) visit(i);
  }
}

template <typename Visit>
void Store::for_each_page(Visit visit) {
  for (size_t number = 0; number < Catalog::kShards; ++number) {
    Lock lock(mutex_);
    const std::vector<Page*> pages = catalog_.shard(number);
    for (Page* page : pages) visit(*page);
    lock.unlock();
    // The mutex is not fair: without a pause, a waiter would sit out the whole sweep.
    if (pages.size() > kRowsPerLock) std::this_thread::sleep_for(20us);
  }
}

bool Store::is_void(const Page& page) const {
  const auto clear = cleared_at_.find(page.owner);
  return page.discarded ||
         (clear != cleared_at_.end() && page.epoch < clear->second && !page.pinned);
}

Page* Store::find_readable(const Key& key) {
  Page* page = catalog_.find(key);
  return page && page->complete && is_ours(*page) && !is_void(*page) && !closed_ ? page : nullptr;
}

Page* Store::find_placement(const Key& key, uint64_t serial) {
  Page* page = catalog_.find(key);
  return page && page->serial == serial ? page : nullptr;
}

void Store::count_error(int error) {
  ++errors_;
  last_error_ = error;
}

void Store::contains(std::span<const Key> keys, bool* found) {
  for_each_row(keys.size(), [&](size_t row) { found[row] = find_readable(keys[row]); });
}

bool Store::touch(std::span<const Key> keys, const uint64_t* ranks) {
  Lock lock(touch_mutex_);
  for (size_t row = 0; row < keys.size() && touches_.size() < kMostTouches; ++row) {
    touches_.emplace_back(keys[row], ranks[row]);
  }
  return touches_.size() > kManyTouches;
}

void Store::apply_touches() {
  Lock applying(apply_mutex_);
  Lock lock(touch_mutex_);
  const auto touches = std::exchange(touches_, {});
  lock.unlock();
  for_each_row(touches.size(), [&](size_t i) {
    if (Page* page = catalog_.find(touches[i].first)) catalog_.raise(*page, touches[i].second);
  });
}

void Store::discard(std::span<const Key> keys) {
  for_each_row(keys.size(), [&](size_t row) {
    Page* page = catalog_.find(keys[row]);
    if (!page || !is_ours(*page)) return;
    page->discarded = true;
    if (page->complete) catalog_.remove(*page);
  });
}

void Store::read(const Batch& batch, bool* verified) {
  std::fill_n(verified, batch.keys.size(), false);
  std::vector<size_t> rows = all_rows(batch);
  for (int attempt = 0; attempt < kAttempts && !rows.empty(); ++attempt) {
    rows = read_rows(batch, rows, verified);
  }
}

// Returns the rows whose pages were moved or evicted while they were read.
std::vector<size_t> Store::read_rows(const Batch& batch, std::span<const size_t> rows,
                                     bool* verified) {
  struct Reading {
    size_t row;
    uint64_t serial;
    uint32_t crc;
    uint8_t* memory;
  };
  Buffers::Buffer buffer;
  if (batch.permit) {
    uint64_t blocks = 0;
    for (size_t row : rows) blocks += blocks_for(batch.sizes[row]);
    buffer = buffers_.take(blocks * kBlock);
  }
  uint8_t* next = buffer.memory.get();
  std::vector<Reading> readings;
  std::vector<Segment> segments;
  for_each_row(rows.size(), [&](size_t i) {
    const size_t row = rows[i];
    Page* page = find_readable(batch.keys[row]);
    if (!page) return;
    if (page->size != batch.sizes[row]) {
      count_error(EBADMSG);
      return catalog_.remove(*page);
    }
    uint8_t* memory = batch.memory(row);
    if (next) memory = std::exchange(next, next + blocks_for(page->size) * kBlock);
    readings.push_back({row, page->serial, page->crc, memory});
    add_segments(segments, page->fragments, memory, row);
  });
  const auto errors = transfer(files_, Direction::kRead, segments, batch.keys.size());

  std::vector<size_t> moved;
  for (const auto [row, serial, crc, memory] : readings) {
    const Key& key = batch.keys[row];
    if (batch.permit && !errors[row]) {
      verified[row] = batch.permit->fill(key, batch.memory(row), memory, batch.sizes[row]) == crc;
      if (!verified[row]) batch.permit->wipe(batch.memory(row), batch.sizes[row]);
    } else {
      verified[row] = !errors[row] && batch.checksum(row) == crc;
    }
    if (verified[row]) continue;
    Lock lock(mutex_);
    if (Page* page = find_placement(key, serial)) {
      count_error(errors[row] ? errors[row] : EBADMSG);
      catalog_.remove(*page);
    } else {
      moved.push_back(row);
    }
  }
  if (buffer.memory) buffers_.give_back(std::move(buffer));
  return moved;
}

void Store::write(const Batch& batch, const uint64_t* ranks, bool pinned, uint32_t epoch,
                  bool* stored) {
  std::fill_n(stored, batch.keys.size(), false);
  apply_touches();
  std::vector<size_t> rows = all_rows(batch);
  for (int attempt = 0; attempt < kAttempts && !rows.empty(); ++attempt) {
    rows = write_rows(batch, rows, ranks, pinned, epoch, stored);
    for (size_t row : rows) {
      if (!wait_for_writer(batch.keys[row])) return;
    }
  }
}

// Returns the rows whose keys someone else is writing.
std::vector<size_t> Store::write_rows(const Batch& batch, std::span<const size_t> rows,
                                      const uint64_t* ranks, bool pinned, uint32_t epoch,
                                      bool* stored) {
  struct Writing {
    size_t row;
    Page* page;
    uint32_t crc;
  };
  std::vector<Writing> writings;
  std::vector<Segment> segments;
  std::vector<size_t> contested;
  for_each_row(rows.size(), [&](size_t i) {
    const size_t row = rows[i];
    if (closed_ || (epoch != epoch_ && !pinned)) return;
    if (Page* page = catalog_.find(batch.keys[row])) {
      if (!page->complete) return contested.push_back(row);
      if (find_readable(page->key) && page->size == batch.sizes[row]) {
        catalog_.raise(*page, ranks[row]);
        if (pinned) catalog_.pin(*page);
        stored[row] = true;
        return;
      }
      catalog_.remove(*page);
    }
    Fragments fragments = catalog_.allocate(batch.sizes[row], pinned ? kAnyRank : ranks[row]);
    if (fragments.empty()) return;
    add_segments(segments, fragments, batch.memory(row), row);
    Page& page = catalog_.add({.key = batch.keys[row],
                               .owner = owner_,
                               .rank = ranks[row],
                               .size = batch.sizes[row],
                               .epoch = epoch_,
                               .pinned = pinned,
                               .fragments = std::move(fragments)});
    writings.push_back({row, &page, 0});
  });

  // Old records go before their blocks are overwritten, and new ones come after, so that the index
  // describes only complete pages whenever the process dies.
  flush();
  try {
    for (auto& [row, page, crc] : writings) crc = batch.checksum(row);
  } catch (const Revoked&) {
    segments.clear();
  }
  const auto errors = transfer(files_, Direction::kWrite, segments, batch.keys.size());
  // The kernel's reading cannot be stopped, so the pages may have changed under it.
  const bool revoked = batch.permit && batch.permit->revoked();
  for_each_row(writings.size(), [&](size_t i) {
    const auto [row, page, crc] = writings[i];
    if (errors[row] && !revoked) count_error(errors[row]);
    stored[row] = !errors[row] && !revoked && !is_void(*page) && !closed_;
    stored[row] ? catalog_.complete(*page, crc) : catalog_.remove(*page);
  });
  write_ended_.notify_all();
  flush();
  return contested;
}

bool Store::wait_for_writer(const Key& key) {
  Lock lock(mutex_);
  return write_ended_.wait_for(lock, kLongestWaitForWriter, [&] {
    const Page* page = catalog_.find(key);
    return !page || page->complete;
  });
}

int Store::flush() {
  Lock index_lock(index_mutex_);
  Lock lock(mutex_);
  if (closed_) return 0;
  const std::set<uint64_t> dirty = catalog_.take_dirty_blocks();
  lock.unlock();
  int failure = 0;
  for (uint64_t number : dirty) {
    lock.lock();
    const IndexBlock block = catalog_.index_block(number);
    const bool within_quota = number < catalog_.limits().index_blocks;
    lock.unlock();
    if (!within_quota && number >= files_.index_blocks()) continue;
    if (const int error = files_.write_index(number, block)) {
      if (number < files_.index_blocks()) failure = error;
      Lock relock(mutex_);
      count_error(error);
      catalog_.mark_dirty(number);
    }
  }
  return failure;
}

void Store::set_owner(uint64_t owner) {
  Lock lock(mutex_);
  owner_ = owner;
}

uint32_t Store::epoch() {
  Lock lock(mutex_);
  return epoch_;
}

void Store::begin_clear() {
  Lock lock(mutex_);
  cleared_at_[owner_] = ++epoch_;
}

void Store::finish_clear() {
  for_each_page([&](Page& page) {
    if (page.complete && is_void(page)) catalog_.remove(page);
  });
  check(flush(), "write the index");
  check(files_.sync_index(), "sync the index");
}

void Store::resize(uint64_t quota) {
  Lock resize_lock(resize_mutex_);
  apply_touches();
  Lock lock(mutex_);
  const Limits before = catalog_.limits(), after(quota);
  if (closed_) throw Error("it is closed");
  if (catalog_.pinned_blocks() > after.data_blocks) {
    throw Error("suspended requests hold " + std::to_string(catalog_.pinned_blocks() * kBlock) +
                " bytes, more than the new size has room for. Resume or release some first");
  }
  catalog_.set_limits(after);
  lock.unlock();
  if (quota >= before.quota) return;
  try {
    shrink();
  } catch (...) {
    lock.lock();
    catalog_.set_limits(before);
    throw;
  }
}

// Evicts the lowest ranks, moves what is left out of the files' ends, and cuts those off.
void Store::shrink() {
  for (bool more = true; more;) {
    for_each_row(kRowsPerLock,
                 [&](size_t) { more = catalog_.overfull() && catalog_.evict_lowest(kAnyRank); });
    std::this_thread::yield();
  }
  std::vector<std::pair<uint64_t, Key>> outside;
  for_each_page([&](Page& page) {
    if (catalog_.within_limits(page)) return;
    outside.emplace_back(page.pinned ? kAnyRank : page.rank, page.key);
  });
  std::ranges::sort(outside, std::greater{});

  const auto deadline = std::chrono::steady_clock::now() + kTimeForRelocating;
  for (const auto& [rank, key] : outside) {
    if (!wait_for_writer(key)) throw Error("a write does not end. Check the disk");
    if (rank == kAnyRank || std::chrono::steady_clock::now() < deadline) relocate(key);
    Lock lock(mutex_);
    Page* page = catalog_.find(key);
    if (!page || catalog_.within_limits(*page)) continue;
    if (page->pinned) throw Error("a suspended request's page cannot be moved. Try again later");
    catalog_.evict(*page);
  }
  flush();
  Lock index_lock(index_mutex_);
  if (Lock lock(mutex_); closed_) throw Error("it is closed");
  check(files_.truncate(catalog_.limits()), "shorten the files");
}

void Store::relocate(const Key& key) {
  Lock lock(mutex_);
  Page* page = catalog_.find(key);
  if (closed_ || !page || catalog_.within_limits(*page)) return;
  const Page original = *page;
  Fragments target = catalog_.allocate(original.size, original.pinned ? kAnyRank : original.rank);
  lock.unlock();
  if (target.empty()) return;

  flush();
  std::vector<Block> buffer(blocks_for(original.size));
  const auto copy = [&](Direction direction, const Fragments& fragments) {
    std::vector<Segment> segments;
    add_segments(segments, fragments, reinterpret_cast<uint8_t*>(buffer.data()), 0);
    return transfer(files_, direction, segments, 1)[0] == 0;
  };
  const bool copied = copy(Direction::kRead, original.fragments) && copy(Direction::kWrite, target);

  lock.lock();
  page = find_placement(key, original.serial);
  page&& copied ? catalog_.move(*page, std::move(target)) : catalog_.release(target);
}

void Store::close() {
  apply_touches();
  flush();
  {
    Lock index_lock(index_mutex_);
    Lock lock(mutex_);
    closed_ = true;
  }
  // A sync can take long, and the next opener has no need to wait for it.
  files_.unlock();
  files_.sync_pages();
  files_.sync_index();
}

Usage Store::usage() {
  Lock lock(mutex_);
  return {catalog_.limits().quota,
          catalog_.used_blocks() * kBlock,
          catalog_.pages(),
          catalog_.evictions(),
          catalog_.eviction_age_seconds(),
          errors_,
          last_error_};
}

}  // namespace kvflow::disk
