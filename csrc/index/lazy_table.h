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
  T get(Id id) const { return id < end_ ? values_[id] : T{}; }
  void reset(Id id) {
    if (id < end_) values_[id] = {};
  }

 private:
  [[gnu::noinline]] void grow(Id id) {
    Id end = static_cast<Id>(static_cast<size_t>(id) + 256);
    values_.cover(end);
    std::fill(values_.row(end_), values_.row(end), T{});
    end_ = end;
  }

  Table<Id, T> values_;
  Id end_{};
};

}  // namespace kvflow
