// Exports memory as a DLPack capsule.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <utility>
#include <vector>

namespace kvflow::copy {

// `strides` are in elements. The capsule, and then its consumer, keep `owner` alive.
nanobind::object export_dlpack(nanobind::handle owner, uintptr_t address,
                               std::vector<int64_t> shape, std::vector<int64_t> strides,
                               std::pair<uint8_t, uint8_t> code_and_bits,
                               std::pair<int32_t, int32_t> device, bool versioned);

}  // namespace kvflow::copy
