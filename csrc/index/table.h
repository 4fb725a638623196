// Flat storage for the records that exist once per page or block.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

namespace kvflow {

// Rows of `width` values, indexed by id. A large one grows by remapping instead of copying, so that
// it never pauses the loop, and rows never used take no memory.
template <class Id, class T>
class Table {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  explicit Table(size_t width = 1) : width_(width) {}
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  ~Table() { bytes() < kLeastMapped ? std::free(data_) : void(munmap(data_, bytes())); }

  T& operator[](Id id) { return data_[static_cast<size_t>(id)]; }
  const T& operator[](Id id) const { return data_[static_cast<size_t>(id)]; }
  T* row(Id id) { return data_ + static_cast<size_t>(id) * width_; }
  const T* row(Id id) const { return data_ + static_cast<size_t>(id) * width_; }

  // Both have one width.
  void swap(Table& other) { std::swap(data_, other.data_), std::swap(capacity_, other.capacity_); }

  // Makes room for `id`. New rows are not initialised, and references are invalidated.
  void cover(Id id) {
    size_t index = static_cast<size_t>(id);
    if (index >= capacity_) [[unlikely]]
      grow(2 * index + 64);
  }

  // Takes the page faults of an empty table's first rows now, so that no request does.
  void prepare(size_t rows) {
    grow(rows + 64);
    // All of it, since a mapping that has been split cannot be remapped.
    const bool mapped = bytes() >= kLeastMapped;
    if (mapped) madvise(data_, bytes(), MADV_HUGEPAGE);
    for (size_t at = 0; at < bytes(); at += 4096) reinterpret_cast<volatile char*>(data_)[at] = 0;
    if (mapped) madvise(data_, bytes(), MADV_NOHUGEPAGE);  // A request must not fault in 2 MiB.
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kLeastMapped = SIZE_MAX;  // It guards only what malloc gives.
#else
  // realloc would copy up to 32 MiB, in a process that has once freed as much.
  static constexpr size_t kLeastMapped = 1 << 20;
#endif

  size_t bytes() const { return capacity_ * width_ * sizeof(T); }

  [[gnu::noinline]] void grow(size_t capacity) {
    if (capacity <= capacity_) return;
    const size_t before = bytes(), after = capacity * width_ * sizeof(T);
    void* grown = after < kLeastMapped     ? std::realloc(data_, after)
                  : before >= kLeastMapped ? mremap(data_, before, after, MREMAP_MAYMOVE)
                                           : mmap(nullptr, after, PROT_READ | PROT_WRITE,
                                                  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!grown || grown == MAP_FAILED) throw std::bad_alloc();
    if (data_ && before < kLeastMapped && after >= kLeastMapped) {
      std::memcpy(grown, data_, before);
      std::free(data_);
    }
    data_ = static_cast<T*>(grown);
    capacity_ = capacity;
  }

  T* data_ = nullptr;
  size_t width_, capacity_ = 0;
};

// A list that grows as a Table does, with no pause to copy it.
template <class T>
class Stack {
 public:
  bool empty() const { return !size_; }
  size_t size() const { return size_; }
  std::span<T> items() { return {items_.row(0), size_}; }
  std::span<const T> items() const { return {items_.row(0), size_}; }
  void push(T item) { items_.cover(size_), items_[size_++] = item; }
  void push(std::span<const T> more) {
    items_.cover(size_ + more.size());
    std::ranges::copy(more, items_.row(std::exchange(size_, size_ + more.size())));
  }
  T pop() { return items_[--size_]; }
  void swap(Stack& other) { items_.swap(other.items_), std::swap(size_, other.size_); }
  void truncate(size_t size) { size_ = size; }
  // Moves the items that `stays` refuses to `other`. Neither keeps its order.
  void move_to(Stack& other, auto&& stays) {
    const std::span<T> moving = std::ranges::partition(items(), stays);
    const size_t kept = size_ - moving.size();
    if (moving.size() <= kept + other.size()) return other.push(moving), truncate(kept);
    // Fresh memory is slow to touch, so the few change places instead of the many.
    push(other.items());
    other.truncate(0);
    other.push(items().first(kept));
    std::ranges::copy(items().last(kept), items().begin());
    truncate(size_ - kept);
    swap(other);
  }

 private:
  Table<size_t, T> items_;
  size_t size_ = 0;
};

// Hands out ids from 1, and reuses those given back.
template <class Id>
class IdSource {
 public:
  Id take() { return free_.empty() ? Id{end_++} : free_.pop(); }
  // The same, for each of `ids`.
  void take(std::span<Id> ids) {
    const size_t reused = std::min(ids.size(), free_.size());
    std::copy_n(free_.items().rbegin(), reused, ids.begin());
    free_.truncate(free_.size() - reused);
    for (Id& id : ids.subspan(reused)) id = Id{end_++};
  }
  void give_back(Id id) { free_.push(id); }
  void give_back(std::span<const Id> ids) { free_.push(ids); }
  uint32_t end() const { return end_; }
  size_t live() const { return end_ - 1 - free_.size(); }

 private:
  uint32_t end_ = 1;
  Stack<Id> free_;
};

template <class Id>
struct Links {
  Id previous, next;
};

// A queue threaded through its members' own links. `links(id)` returns them; id 0 ends the queue.
template <class Id>
struct Queue {
  Id front{}, back{};

  bool empty() const { return front == Id{}; }

  void push(Id id, auto&& links) {
    links(id) = {back, Id{}};
    (back == Id{} ? front : links(back).next) = id;
    back = id;
  }

  void push(std::span<const Id> ids, auto&& links) {
    if (ids.empty()) return;
    (back == Id{} ? front : links(back).next) = ids.front();
    Id previous = std::exchange(back, ids.back());
    for (size_t at = 1; at < ids.size(); ++at)
      links(ids[at - 1]) = {std::exchange(previous, ids[at - 1]), ids[at]};
    links(ids.back()) = {previous, Id{}};
  }

  void erase(Id id, auto&& links) { erase(id, id, links); }

  // And all between them.
  void erase(Id first, Id last, auto&& links) {
    const Id previous = links(first).previous, next = links(last).next;
    (previous == Id{} ? front : links(previous).next) = next;
    (next == Id{} ? back : links(next).previous) = previous;
  }
};

}  // namespace kvflow
