// Host memory that grows and shrinks in place.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvflow::copy {

class Mapping {
 public:
  // Reserves addresses only: memory is spent by `populate`, or on first touch.
  // They start at `hint` if that is free.
  Mapping(size_t reserved, uintptr_t hint);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(start_); }
  size_t reserved() const { return reserved_; }

  // Reserves the addresses that follow, up to this many bytes in all, or throws.
  void extend(size_t reserved);

  // A fork copies every pinned page at once, or, before Linux 5.9, leaves the GPU with the child's.
  void hide_from_forks();

  // Faults the range in, or throws and leaves none of it in.
  void populate(size_t begin, size_t end);

  // Gives the range's memory back. It reads as zeros, so a stale view cannot crash the process.
  void discard(size_t begin, size_t end);

 private:
  void advise();

  size_t reserved_;
  bool hidden_from_forks_ = false;
  char* base_;
  char* start_;
};

}  // namespace kvflow::copy
