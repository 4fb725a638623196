// The two files of a store: their lock, their headers and their I/O. Safe from any thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

#include "disk/format.h"
#include "disk/turnstile.h"

namespace kvflow::disk {

constexpr const char* kPagesFile = "kvflow.pages";
constexpr const char* kIndexFile = "kvflow.index";

// Its message completes "the disk store cannot be used: ".
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws if `error`, an errno, is not 0.
void check(int error, const std::string& action);

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  operator int() const { return number_; }

 private:
  int number_;
};

enum class Direction { kRead, kWrite };

// Blocks of the pages file, and the memory that they go to or come from.
struct Segment {
  uint64_t start;
  uint64_t blocks;
  uint8_t* memory;
  size_t row;
  int error = 0;
};

class Files {
 public:
  // Throws, having changed nothing, if the files are foreign, newer or in use.
  Files(const std::string& folder, bool direct);

  bool direct() const { return direct_; }
  uint64_t data_blocks() const;

  // Neighbours on disk share a system call. Sets each segment's `error`.
  void transfer(Direction direction, std::span<Segment> segments);

  void scan_index(const std::function<void(uint64_t slot, const Record&)>& visit) const;
  uint64_t index_blocks() const;

  // These return an errno, or 0.
  int write_index(uint64_t number, const IndexBlock& block);
  int sync_index();
  int sync_pages();
  int truncate(const Limits& limits);

  void unlock();

 private:
  void check_format() const;
  int transfer_run(Direction direction, std::span<const Segment> run);

  Descriptor pages_;
  Descriptor direct_pages_;
  Descriptor index_;
  std::atomic<bool> direct_ = false;
  Turnstile reads_;
  Turnstile writes_;
};

}  // namespace kvflow::disk
