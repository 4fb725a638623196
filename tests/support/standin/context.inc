// Initialisation, devices, contexts, and the door that every call passes through.

static const auto kPrimary = reinterpret_cast<CUcontext>(0xC0DE0000);
static thread_local std::vector<CUcontext> context_stack;
static thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// NVIDIA calls these "potentially unsafe", and gives no list. Ours has all that allocate or wait.
static bool breaks_a_capture(const std::string& call) {
  static const auto& unsafe =
      *new std::set<std::string>{"cuMemAddressReserve", "cuMemAddressFree",  "cuMemCreate",
                                 "cuMemRelease",        "cuMemMap",          "cuMemUnmap",
                                 "cuMemSetAccess",      "cuMemHostRegister", "cuMemHostUnregister",
                                 "cuModuleLoadData",    "cuModuleUnload",    "cuEventSynchronize",
                                 "cuStreamSynchronize", "cuMemcpy"};
  const bool forbidden = call == "cuCtxSynchronize" ||
                         (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED && unsafe.contains(call));
  return forbidden &&
         std::ranges::any_of(state.streams, [](const auto& one) { return one.second->capturing; });
}

CUresult standin::enter(Lock& lock, const std::string& call, Needs needs) {
  ++state.calls[call];
  state.changed.wait(lock, [&] { return !state.held_calls.contains(call); });
  if (needs != kNothing) {
    if (context_stack.empty() || context_stack.back() != kPrimary) {
      return violation(call + " without the primary context current", CUDA_ERROR_INVALID_CONTEXT);
    }
    if (state.context_references == 0) {
      return violation(call + " after the context was released", CUDA_ERROR_INVALID_CONTEXT);
    }
  }
  if (breaks_a_capture(call)) {
    return violation(call + " broke a graph capture", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  if (needs == kContext && state.sticky) return state.sticky;
  for (Fault& fault : state.faults) {
    if (fault.call == call && fault.skip-- <= 0 && fault.times-- > 0) return fault.code;
  }
  return CUDA_SUCCESS;
}

ENTRY(cuInit, unsigned) {
  ENTER("cuInit", kNothing);
  return state.settings["gpus"] ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

// NVRTC and the runtime ask for the driver's private calls, and go without if there are none.
ENTRY(cuGetExportTable, const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_FOUND;
}

ENTRY(cuDriverGetVersion, int* version) {
  ENTER("cuDriverGetVersion", kNothing);
  *version = state.settings["version"];
  return CUDA_SUCCESS;
}

ENTRY(cuDeviceGetCount, int* count) {
  ENTER("cuDeviceGetCount", kNothing);
  *count = state.settings["gpus"];
  return CUDA_SUCCESS;
}

ENTRY(cuDeviceGet, CUdevice* device, int ordinal) {
  ENTER("cuDeviceGet", kNothing);
  *device = ordinal;
  return ordinal < state.settings["gpus"] ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

ENTRY(cuDeviceGetName, char* name, int room, CUdevice) {
  ENTER("cuDeviceGetName", kNothing);
  std::snprintf(name, room, "stand-in, not a GPU");
  return CUDA_SUCCESS;
}

ENTRY(cuDeviceTotalMem, size_t* bytes, CUdevice) {
  ENTER("cuDeviceTotalMem", kNothing);
  *bytes = state.settings["total_bytes"];
  return CUDA_SUCCESS;
}

ENTRY(cuDeviceGetAttribute, int* value, CUdevice_attribute attribute, CUdevice) {
  ENTER("cuDeviceGetAttribute", kNothing);
  *value = 0;
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) {
    *value = state.settings["multiprocessors"];
  }
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = 9;
  if (attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) *value = 1;
  if (attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) {
    *value = state.settings["host_pointers"];
  }
  return CUDA_SUCCESS;
}

ENTRY(cuDevicePrimaryCtxRetain, CUcontext* context, CUdevice) {
  ENTER("cuDevicePrimaryCtxRetain", kNothing);
  ++state.context_references;
  *context = kPrimary;
  return CUDA_SUCCESS;
}

ENTRY(cuDevicePrimaryCtxRelease, CUdevice) {
  ENTER("cuDevicePrimaryCtxRelease", kNothing);
  if (state.context_references == 0) return violation("the context was released twice");
  --state.context_references;
  return CUDA_SUCCESS;
}

ENTRY(cuCtxGetCurrent, CUcontext* context) {
  ENTER("cuCtxGetCurrent", kNothing);
  *context = context_stack.empty() ? nullptr : context_stack.back();
  return CUDA_SUCCESS;
}

ENTRY(cuCtxSetCurrent, CUcontext context) {
  ENTER("cuCtxSetCurrent", kNothing);
  if (!context_stack.empty()) context_stack.pop_back();
  if (context) context_stack.push_back(context);
  return CUDA_SUCCESS;
}

ENTRY(cuCtxPushCurrent, CUcontext context) {
  ENTER("cuCtxPushCurrent", kNothing);
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

ENTRY(cuCtxPopCurrent, CUcontext* context) {
  ENTER("cuCtxPopCurrent", kNothing);
  if (context_stack.empty()) return violation("cuCtxPopCurrent without a push");
  if (context) *context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

ENTRY(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode* mode) {
  ENTER("cuThreadExchangeStreamCaptureMode", kNothing);
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

extern "C" CUresult cuGetProcAddress_v2(const char* symbol, void** address, int version, cuuint64_t,
                                        CUdriverProcAddressQueryResult* result) {
  Lock lock(state.mutex);
  const std::string name = symbol;
  *address = entry_points().contains(name) ? entry_points()[name] : nullptr;
  if (name == "cuGetProcAddress") *address = reinterpret_cast<void*>(&cuGetProcAddress_v2);
  if (name == "cuMemcpyBatchAsync" && version >= 12080) {
    if (version > state.settings["version"]) return CUDA_ERROR_INVALID_VALUE;
    *address = version >= 13000 ? reinterpret_cast<void*>(&copy_batch_13)
                                : reinterpret_cast<void*>(&copy_batch_12_8);
  }
  if (result)
    *result = *address ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
