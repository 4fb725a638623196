// Pages as a user's store holds them: the bytes, and then a seal. See docs/formats.md.
#include <cstring>

#include "python/store_arrays.h"
#include "python/without_gil.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvflow::disk {
namespace {

struct Seal {
  uint32_t checksum;
  std::array<char, 4> version{'k', 'v', 'f', '1'};

  bool operator==(const Seal&) const = default;
};

using Memory = Column<uint8_t>;

void check_room(const Numbers& sizes, const Memory& memory) {
  uint64_t room = memory.shape(0);
  for (size_t row = 0; row < sizes.shape(0); ++row) {
    if (sizes(row) > room || room - sizes(row) < sizeof(Seal)) {
      throw nb::value_error("the memory is too small");
    }
    room -= sizes(row) + sizeof(Seal);
  }
}

void seal(const Keys& keys, const Numbers& addresses, const Numbers& sizes, const Memory& memory) {
  const auto rows = rows_of(keys, addresses, sizes);
  check_room(sizes, memory);
  GilReleased released;
  uint8_t* value = memory.data();
  for (size_t row = 0; row < rows.size(); value += sizes(row++) + sizeof(Seal)) {
    std::memcpy(value, reinterpret_cast<const void*>(addresses(row)), sizes(row));
    const Seal seal{page_checksum(rows[row], value, sizes(row))};
    std::memcpy(value + sizes(row), &seal, sizeof seal);
  }
}

// The copy is what is verified, since the store may still be writing to the memory.
void unseal(const Keys& keys, const Numbers& addresses, const Numbers& sizes, const Memory& memory,
            const Mask& verified) {
  const auto rows = rows_of(keys, addresses, sizes, verified);
  check_room(sizes, memory);
  GilReleased released;
  const uint8_t* value = memory.data();
  for (size_t row = 0; row < rows.size(); value += sizes(row++) + sizeof(Seal)) {
    Seal seal{};
    std::memcpy(&seal, value + sizes(row), sizeof seal);
    verified(row) = false;
    if (seal.version != Seal{}.version) continue;
    void* page = reinterpret_cast<void*>(addresses(row));
    std::memcpy(page, value, sizes(row));
    verified(row) = seal.checksum == page_checksum(rows[row], page, sizes(row));
  }
}

// Copies each value that has the right length to its place.
void fill(const nb::list& values, const Numbers& sizes, const Memory& memory) {
  if (values.size() != sizes.shape(0)) throw nb::value_error("give one value for each name");
  check_room(sizes, memory);
  uint8_t* place = memory.data();
  for (size_t row = 0; row < sizes.shape(0); place += sizes(row++) + sizeof(Seal)) {
    const nb::object value = values[row];
    if (value.is_none()) continue;
    Py_buffer view;
    if (PyObject_GetBuffer(value.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
    if (static_cast<uint64_t>(view.len) == sizes(row) + sizeof(Seal)) {
      GilReleased released;
      std::memmove(place, view.buf, view.len);
    }
    PyBuffer_Release(&view);
  }
}

}  // namespace

void bind_sealed(nb::module_ module) {
  module.attr("SEAL_BYTES") = sizeof(Seal);
  module.def("seal", &seal, "keys"_a, "addresses"_a, "sizes"_a, "memory"_a.noconvert());
  module.def("unseal", &unseal, "keys"_a, "addresses"_a, "sizes"_a, "memory"_a.noconvert(),
             "verified"_a.noconvert());
  module.def("fill", &fill, "values"_a, "sizes"_a, "memory"_a.noconvert());
}

}  // namespace kvflow::disk
