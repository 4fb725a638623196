// kvflow/_native/keyed.pyi describes the module.
#include "keyed/keyed_pool.h"
#include "python/core.h"
#include "python/read_tokens.h"
#include "python/store_arrays.h"

namespace kvflow {
namespace {

using disk::rows_of;
using keyed::KeyedPool;
using keyed::ShortKey;
using Integers = disk::Column<const int32_t>;

struct Inventory {
  keyed::KeySet keys;
};

template <class T>
std::span<T> all(const disk::Column<T>& column) {
  return {column.data(), column.shape(0)};
}

auto key_array(std::vector<Key> keys) { return to_array<uint8_t>(std::move(keys), sizeof(Key)); }

}  // namespace

void bind_keyed(nb::module_ module) {
  module.attr("ABSENT") = kNoSlot;
  module.attr("FILLING") = KeyedPool::kFilling;
  module.def("page_keys", [](nb::bytes root, nb::bytes hashes, Integers groups, Integers depths) {
    if (root.size() != sizeof(Key) || groups.size() != depths.size())
      throw nb::value_error("give a root of 32 bytes, and one group for each depth");
    const keyed::Keys blocks{static_cast<const Key*>(hashes.data()), hashes.size() / sizeof(Key)};
    return key_array(
        keyed::page_keys(*static_cast<const Key*>(root.data()), blocks, all(groups), all(depths)));
  });

  nb::class_<KeyedPool>(module, "KeyedPool")
      .def(nb::init<int, int, int, bool>())
      .def_prop_ro("pages", &KeyedPool::pages)
      .def_prop_ro("held", &KeyedPool::held)
      .def("find", [](KeyedPool& pool,
                      disk::Keys keys) { return to_array<Slot>(pool.find(rows_of(keys))); })
      .def("claim",
           [](KeyedPool& pool, disk::Keys keys, disk::Numbers ranks, bool forced) {
             return to_array<Slot>(pool.claim(rows_of(keys, ranks), all(ranks), forced));
           })
      .def("publish",
           [](KeyedPool& pool, Integers slots, bool filled) { pool.publish(all(slots), filled); })
      .def("hold", [](KeyedPool& pool, Integers slots) { pool.hold(all(slots)); })
      .def("release", [](KeyedPool& pool, Integers slots) { pool.release(all(slots)); })
      .def("touch", [](KeyedPool& pool, disk::Keys keys,
                       disk::Numbers ranks) { pool.raise(rows_of(keys, ranks), all(ranks)); })
      .def("keep",
           [](KeyedPool& pool, disk::Keys keys, int change) { pool.keep(rows_of(keys), change); })
      .def("leave",
           [](KeyedPool& pool, disk::Keys keys, nb::handle source, int prompt_length) {
             TokenList tokens;
             read_integers(source, "the tokens", tokens);
             pool.leave(rows_of(keys), std::move(tokens), prompt_length);
           })
      .def("clear", &KeyedPool::clear)
      .def("take_evicted", [](KeyedPool& pool) { return key_array(pool.take_evicted()); });

  nb::class_<Inventory>(module, "KeySet")
      .def(nb::init<>())
      .def("add",
           [](Inventory& set, disk::Keys keys) {
             for (const Key& key : rows_of(keys)) set.keys.insert(ShortKey{}(key));
           })
      .def("remove",
           [](Inventory& set, disk::Keys keys) {
             for (const Key& key : rows_of(keys)) set.keys.erase(ShortKey{}(key));
           })
      .def("contains", [](Inventory& set, disk::Keys keys) {
        std::vector<uint8_t> found;
        for (const Key& key : rows_of(keys)) found.push_back(set.keys.contains(ShortKey{}(key)));
        return to_array<bool>(std::move(found));
      });
}

}  // namespace kvflow
