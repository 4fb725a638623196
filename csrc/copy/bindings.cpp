#include <nanobind/nanobind.h>

namespace kvflow {
void bind_copy(nanobind::module_) {}
}  // namespace kvflow
