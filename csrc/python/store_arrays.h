// The arrays in which Python passes pages to the stores.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <span>

#include "disk/format.h"

namespace kvflow::disk {

template <typename T>
using Column = nanobind::ndarray<T, nanobind::ndim<1>, nanobind::c_contig, nanobind::device::cpu>;
using Keys = nanobind::ndarray<const uint8_t, nanobind::shape<-1, 32>, nanobind::c_contig,
                               nanobind::device::cpu>;
using Numbers = Column<const uint64_t>;
using Mask = Column<bool>;

template <typename... Columns>
std::span<const Key> rows_of(const Keys& keys, const Columns&... columns) {
  if (((columns.shape(0) != keys.shape(0)) || ...)) {
    throw nanobind::value_error("every array needs one row per key");
  }
  return {reinterpret_cast<const Key*>(keys.data()), keys.shape(0)};
}

}  // namespace kvflow::disk
