#include <nanobind/nanobind.h>

namespace kvflow {
void bind_disk(nanobind::module_) {}
}  // namespace kvflow
