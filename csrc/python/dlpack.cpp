// Memory to and from other array libraries, through nanobind's DLPack.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;

namespace kvflow {
namespace {

using Dtype = std::tuple<uint8_t, uint8_t, uint16_t>;  // Code, bits and lanes.
using Device = std::pair<int, int>;

nb::ndarray<nb::array_api> export_array(nb::handle owner, uintptr_t address,
                                        const std::vector<size_t>& shape,
                                        const std::vector<int64_t>& strides, Dtype dtype,
                                        Device device) {
  const auto [code, bits, lanes] = dtype;
  return {reinterpret_cast<void*>(address),
          shape.size(),
          shape.data(),
          owner,
          strides.data(),
          {code, bits, lanes},
          device.first,
          device.second};
}

// Keeps another library's memory alive.
struct Imported {
  nb::ndarray<nb::ro> array;
  bool writable;

  std::vector<int64_t> per_axis(const int64_t* values) const {
    return {values, values + array.ndim()};
  }
};

}  // namespace

void bind_dlpack(nb::module_ module) {
  module.def("export_array", export_array);

  // The first overload takes only what may be written.
  module.def("import_array",
             [](const nb::ndarray<>& array) { return Imported{nb::ndarray<nb::ro>(array), true}; });
  module.def("import_array",
             [](const nb::ndarray<nb::ro>& array) { return Imported{array, false}; });

  nb::class_<Imported>(module, "Imported")
      .def_ro("writable", &Imported::writable)
      .def_prop_ro("address",
                   [](Imported& self) { return reinterpret_cast<uintptr_t>(self.array.data()); })
      .def_prop_ro("shape", [](Imported& self) { return self.per_axis(self.array.shape_ptr()); })
      .def_prop_ro("strides", [](Imported& self) { return self.per_axis(self.array.stride_ptr()); })
      .def_prop_ro("dtype",
                   [](Imported& self) {
                     const nb::dlpack::dtype dtype = self.array.dtype();
                     return Dtype{dtype.code, dtype.bits, dtype.lanes};
                   })
      .def_prop_ro("device", [](Imported& self) {
        return Device{self.array.device_type(), self.array.device_id()};
      });
}

}  // namespace kvflow
