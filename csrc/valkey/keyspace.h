// One namespace's pages as a server's strings, which docs/formats.md describes.
// Each call blocks, takes one round trip unless it finds damage, and is safe to repeat.
#pragma once

#include "valkey/wire.h"

namespace kvflow::valkey {

using disk::Batch;
using disk::Key;

enum class Outcome : uint8_t { kAbsent, kDone, kFailed };
using Outcomes = std::vector<Outcome>;

class Keyspace {
 public:
  explicit Keyspace(std::string prefix) : prefix_(std::move(prefix)) {}

  Outcomes contains(Wire& wire, std::span<const Key> keys) const;
  // Whether every string of each page is there. The server counts them as used.
  // `expiry` is in seconds, and 0 for none.
  Outcomes refresh(Wire& wire, std::span<const Key> keys, const uint64_t* sizes,
                   int64_t expiry) const;
  Outcomes read(Wire& wire, const Batch& batch) const;
  Outcomes write(Wire& wire, const Batch& batch, int64_t expiry) const;
  // Done where this very call removed the page. It takes two round trips.
  Outcomes discard(Wire& wire, std::span<const Key> keys) const;
  // False if the server refused any of it.
  bool clear(Wire& wire) const;

 private:
  // Part 0 is the head.
  std::string name(const Key& key, uint64_t part) const;
  void unlink(Wire& wire, const Batch& batch, std::span<const size_t> rows) const;

  std::string prefix_;
};

}  // namespace kvflow::valkey
