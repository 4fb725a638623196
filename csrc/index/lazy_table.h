// A value for each id, the default at first. It takes no memory until it is used.
#pragma once

#include <algorithm>

#include "index/table.h"

namespace kvflow {

template <class Id, class T>
class LazyTable {
 public:
  T& operator[](Id id) {
    if (id >= end_) [[unlikely]]
      grow(id);
    return values_[id];
  }
  void prepare(size_t ids) { values_.prepare(ids + kGrowth), grow(static_cast<Id>(ids)); }
  T get(Id id) const { return id < end_ ? values_[id] : T{}; }
  void reset(std::span<const Id> ids) {
    for (Id id : end_ == Id{} ? std::span<const Id>() : ids) reset(id);
  }
  // All of `ids` are below `end`.
  void set(std::span<const Id> ids, T value, Id end) {
    if (end > end_) grow(end);
    T* const values = values_.row(Id{});
    for (Id id : ids) values[static_cast<size_t>(id)] = value;
  }
  bool untouched() const { return end_ == Id{}; }
  void reset(Id id) {
    if (id < end_) values_[id] = {};
  }

 private:
  static constexpr size_t kGrowth = 256;

  [[gnu::noinline]] void grow(Id id) {
    Id end = static_cast<Id>(static_cast<size_t>(id) + kGrowth);
    values_.cover(end);
    std::fill(values_.row(end_), values_.row(end), T{});
    end_ = end;
  }

  Table<Id, T> values_;
  Id end_{};
};

}  // namespace kvflow
