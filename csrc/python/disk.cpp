#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "disk/store.h"
#include "python/store_arrays.h"
#include "python/without_gil.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvflow::disk {
namespace {

uint32_t checksum(const nb::bytes& key, uintptr_t address, size_t size, bool portable) {
  const auto crc = portable ? crc32c_portable : crc32c;
  const uint32_t of_key = crc(key.c_str(), key.size(), 0);
  GilReleased released;
  return crc(reinterpret_cast<const void*>(address), size, of_key);
}

void find_intact(const Column<const uint8_t>& records, const Mask& intact) {
  if (records.size() != intact.size() * sizeof(Record)) throw nb::value_error("wrong length");
  for (size_t row = 0; row < intact.size(); ++row) {
    Record record;
    std::memcpy(&record, records.data() + row * sizeof record, sizeof record);
    intact(row) = record.intact();
  }
}

void bind_store(nb::module_ module) {
  nb::class_<Store>(module, "Store")
      .def(
          "__init__",
          [](Store* self, const nb::bytes& folder, uint64_t quota, uint64_t owner, bool direct) {
            const std::string path(folder.c_str(), folder.size());
            GilReleased released;
            new (self) Store(path, quota, owner, direct);
          },
          "folder"_a, "quota"_a, "owner"_a, "direct"_a)
      .def(
          "contains",
          [](Store& self, const Keys& keys, const Mask& found) {
            self.contains(rows_of(keys, found), found.data());
          },
          "keys"_a, "found"_a.noconvert())
      .def("touch",
           [](Store& self, const Keys& keys, const Numbers& ranks) {
             return self.touch(rows_of(keys, ranks), ranks.data());
           })
      .def("discard", [](Store& self, const Keys& keys) { self.discard(rows_of(keys)); })
      .def(
          "read",
          [](Store& self, const Keys& keys, const Numbers& addresses, const Numbers& sizes,
             Permit* permit, const Mask& verified) {
            self.read(
                {rows_of(keys, addresses, sizes, verified), addresses.data(), sizes.data(), permit},
                verified.data());
          },
          "keys"_a, "addresses"_a, "sizes"_a, "permit"_a.none(), "verified"_a.noconvert(),
          WithoutGil())
      .def(
          "write",
          [](Store& self, const Keys& keys, const Numbers& addresses, const Numbers& sizes,
             Permit* permit, const Numbers& ranks, bool pinned, uint32_t epoch,
             const Mask& stored) {
            const auto rows = rows_of(keys, addresses, sizes, ranks, stored);
            self.write({rows, addresses.data(), sizes.data(), permit}, ranks.data(), pinned, epoch,
                       stored.data());
          },
          "keys"_a, "addresses"_a, "sizes"_a, "permit"_a.none(), "ranks"_a, "pinned"_a, "epoch"_a,
          "stored"_a.noconvert(), WithoutGil())
      .def("apply_touches", &Store::apply_touches, WithoutGil())
      .def("set_owner", &Store::set_owner)
      .def("begin_clear", &Store::begin_clear)
      .def("finish_clear", &Store::finish_clear, WithoutGil())
      .def("resize", &Store::resize, WithoutGil())
      .def("close", &Store::close, WithoutGil())
      .def("usage", &Store::usage)
      .def_prop_ro("epoch", &Store::epoch)
      .def_prop_ro("direct", &Store::direct);
}

}  // namespace

void bind_sealed(nb::module_ module);

}  // namespace kvflow::disk

namespace kvflow {

void bind_disk(nb::module_ module) {
  using namespace disk;
  module.attr("FILE_NAMES") = nb::make_tuple(kIndexFile, kPagesFile);
  module.attr("SMALLEST_QUOTA") = Limits::kSmallestQuota;
  module.def("checksum", &checksum, "key"_a, "address"_a, "size"_a, "portable"_a = false);
  module.def("find_intact", &find_intact, "records"_a, "intact"_a.noconvert(), WithoutGil());
  nb::exception<Error>(module, "Error");
  nb::exception<Revoked>(module, "Revoked");
  nb::class_<Permit>(module, "Permit")
      .def(nb::init<>())
      .def("revoke", &Permit::revoke, WithoutGil());
  nb::class_<Usage>(module, "Usage")
      .def_ro("capacity_bytes", &Usage::capacity_bytes)
      .def_ro("used_bytes", &Usage::used_bytes)
      .def_ro("pages", &Usage::pages)
      .def_ro("evictions", &Usage::evictions)
      .def_ro("eviction_age_seconds", &Usage::eviction_age_seconds)
      .def_ro("errors", &Usage::errors)
      .def_ro("last_error", &Usage::last_error);
  bind_store(module);
  bind_sealed(module);
}

}  // namespace kvflow
