#include <nanobind/nanobind.h>

namespace kvflow {
void bind_core(nanobind::module_ module);
void bind_copy(nanobind::module_ module);
void bind_disk(nanobind::module_ module);
void bind_keyed(nanobind::module_ module);
void bind_valkey(nanobind::module_ module);
}  // namespace kvflow

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // Servers call gc.freeze(), after which all looks leaked.
  kvflow::bind_core(module.def_submodule("core", "The books: pages, prefixes and tables."));
  kvflow::bind_copy(module.def_submodule("copy", "Batched copies and their completions."));
  kvflow::bind_disk(module.def_submodule("disk", "The disk store."));
  kvflow::bind_keyed(module.def_submodule("keyed", "The books of pages that are known by key."));
  kvflow::bind_valkey(module.def_submodule("valkey", "Pages to and from a Valkey server."));
}
