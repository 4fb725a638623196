#include <nanobind/nanobind.h>

namespace kvflow {
void bind_core(nanobind::module_) {}
}  // namespace kvflow
