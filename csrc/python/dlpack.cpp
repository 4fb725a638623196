#include "python/dlpack.h"

namespace nb = nanobind;

namespace kvflow::copy {
namespace {

// The three structs below are DLPack's ABI.
struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t dimensions;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct Unversioned {
  static constexpr const char* kName = "dltensor";
  Tensor tensor;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  uint32_t major = 1, minor = 1;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;  // Zero means writable.
  Tensor tensor;
};

struct Kept {
  PyObject* owner;
  std::vector<int64_t> shape, strides;
};

template <typename Managed>
nb::object make_capsule(const Tensor& tensor, Kept* kept) {
  auto* managed = new Managed{};
  managed->tensor = tensor;
  managed->context = kept;
  // A consumer may call this on any thread, even after Python has shut down.
  managed->deleter = [](Managed* self) {
    auto* kept = static_cast<Kept*>(self->context);
    if (Py_IsInitialized()) {
      const PyGILState_STATE state = PyGILState_Ensure();
      Py_DECREF(kept->owner);
      PyGILState_Release(state);
    }
    delete kept;
    delete self;
  };
  PyObject* capsule = PyCapsule_New(managed, Managed::kName, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, Managed::kName)) return;  // Renamed: a consumer owns it now.
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName));
    unused->deleter(unused);
  });
  if (!capsule) {
    managed->deleter(managed);
    throw nb::python_error();
  }
  return nb::steal(capsule);
}

}  // namespace

nb::object export_dlpack(nb::handle owner, uintptr_t address, std::vector<int64_t> shape,
                         std::vector<int64_t> strides, std::pair<uint8_t, uint8_t> code_and_bits,
                         std::pair<int32_t, int32_t> device, bool versioned) {
  auto* kept = new Kept{owner.inc_ref().ptr(), std::move(shape), std::move(strides)};
  const Tensor tensor{.data = reinterpret_cast<void*>(address),
                      .device_type = device.first,
                      .device_id = device.second,
                      .dimensions = static_cast<int32_t>(kept->shape.size()),
                      .code = code_and_bits.first,
                      .bits = code_and_bits.second,
                      .lanes = 1,
                      .shape = kept->shape.data(),
                      .strides = kept->strides.data(),
                      .byte_offset = 0};
  return versioned ? make_capsule<Versioned>(tensor, kept)
                   : make_capsule<Unversioned>(tensor, kept);
}

}  // namespace kvflow::copy
