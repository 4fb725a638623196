// Copies, and kvflow's copy kernel, whose real source runs here one thread after another.

namespace kernel {
struct Index {
  unsigned x;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
static thread_local Index blockIdx, gridDim, threadIdx, blockDim;
#define __global__
#define KVFLOW_KERNEL(...) __VA_ARGS__
#include "copy/copy_kernel.inc"

static void launch(unsigned blocks, unsigned threads, const KernelSpan* spans, unsigned count) {
  gridDim.x = blocks;
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) copy_spans(spans, count);
  }
}
}  // namespace kernel

using kvflow::copy::Span;

constexpr size_t kCrashingBatch = 51'828;  // As reported of driver 580.

static void note_size(const char* what, int64_t size) {
  state.largest[what] = std::max(state.largest[what], size);
}

static bool usable(const std::vector<Span>& spans) {
  for (const Span& span : spans) {
    if (span.bytes == 0 || classify(span.source, span.bytes) == Kind::kUnusable ||
        classify(span.destination, span.bytes) == Kind::kUnusable) {
      violation("a copy is empty, or its memory is freed, pageable or in more than one piece");
      return false;
    }
  }
  return true;
}

static CUresult enqueue_copies(Stream& stream, const std::vector<Span>& spans, const char* delay,
                               std::function<void()> run) {
  if (!usable(spans)) return CUDA_ERROR_INVALID_VALUE;
  const Route route = classify(spans[0].source, 1) == Kind::kPinned        ? kHostToDevice
                      : classify(spans[0].destination, 1) == Kind::kPinned ? kDeviceToHost
                                                                           : kDeviceToDevice;
  const std::string hold = "hold_route_" + std::to_string(route);
  enqueue(stream, {.ready = [hold, &stream] { return stream.callers || !state.settings[hold]; },
                   .valid = [spans] { return usable(spans); },
                   .run =
                       [run, pause = std::chrono::microseconds(state.settings[delay])] {
                         std::this_thread::sleep_for(pause);
                         run();
                       }});
  return CUDA_SUCCESS;
}

static CUresult enqueue_copies(Stream& stream, const std::vector<Span>& spans) {
  return enqueue_copies(stream, spans, "copy_microseconds", [spans] {
    // Last first: a batch is unordered.
    for (auto span = spans.rbegin(); span != spans.rend(); ++span) {
      std::memcpy(pointer(span->destination), pointer(span->source), span->bytes);
    }
  });
}

// Only the test harness and the benchmark call this, between pageable memory and the device.
ENTRY(cuMemcpy, CUdeviceptr destination, CUdeviceptr source, size_t bytes) {
  ENTER("cuMemcpy", kContext);
  auto mapped = [&](CUdeviceptr start) {
    return classify(start, 1) != Kind::kUnusable &&
           classify(start + bytes - 1, 1) != Kind::kUnusable;
  };
  if (!mapped(source) && !mapped(destination)) return violation("a copy of unmapped memory");
  for (const CUdeviceptr start : {source, destination}) {
    if (classify(start, 1) == Kind::kPinned && classify(start, bytes) != Kind::kPinned) {
      return violation("a copy leaves the registration that it starts in");
    }
  }
  std::memcpy(pointer(destination), pointer(source), bytes);
  return CUDA_SUCCESS;
}

ENTRY(cuMemcpyAsync, CUdeviceptr destination, CUdeviceptr source, size_t bytes, CUstream handle) {
  ENTER("cuMemcpyAsync", kContext);
  FIND_STREAM(stream, handle);
  return enqueue_copies(*stream, {{source, destination, bytes}});
}

CUresult standin::copy_batch_13(CUdeviceptr* destinations, CUdeviceptr* sources, size_t* bytes,
                                size_t count, CUmemcpyAttributes* attributes, size_t* firsts,
                                size_t attribute_count, CUstream handle) {
  Lock lock(state.mutex);
  const CUresult fault = enter(lock, "cuMemcpyBatchAsync", kContext);
  if (reinterpret_cast<uint64_t>(handle) <= 1) return violation("a batch on the null stream");
  if (!state.settings["host_pointers"]) return violation("a batch needs usable host pointers");
  if (count == 0 || attribute_count != 1 || firsts[0] != 0 ||
      attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM || attributes->flags) {
    return violation("a batch is empty, or has the wrong attributes");
  }
  if (count >= kCrashingBatch) return violation("a batch is large enough to crash the driver");
  note_size("batch", count);
  FIND_STREAM(stream, handle);
  // Nothing promises that a batch which fails has not begun, so half of it has.
  std::vector<Span> spans;
  for (size_t i = 0; i < (fault ? count / 2 : count); ++i) {
    spans.push_back({sources[i], destinations[i], bytes[i]});
  }
  const CUresult status = spans.empty() ? CUDA_SUCCESS : enqueue_copies(*stream, spans);
  return fault ? fault : status;
}

CUresult standin::copy_batch_12_8(CUdeviceptr* destinations, CUdeviceptr* sources, size_t* bytes,
                                  size_t count, CUmemcpyAttributes* attributes, size_t* firsts,
                                  size_t attribute_count, size_t* failed_index, CUstream handle) {
  *failed_index = SIZE_MAX;
  return copy_batch_13(destinations, sources, bytes, count, attributes, firsts, attribute_count,
                       handle);
}

#if defined(CUDA_VERSION) && CUDA_VERSION >= 12080
static_assert(std::is_same_v<decltype(&copy_batch_12_8), PFN_cuMemcpyBatchAsync_v12080>);
#endif
#if defined(CUDA_VERSION) && CUDA_VERSION >= 13000
static_assert(std::is_same_v<decltype(&copy_batch_13), PFN_cuMemcpyBatchAsync_v13000>);
#endif

ENTRY(cuModuleLoadData, CUmodule* module, const void* image) {
  ENTER("cuModuleLoadData", kContext);
  if (std::memcmp(image, "\177ELF", 4) != 0) return violation("a module is not machine code");
  if (state.settings["kernel"] == kKernelAbsent) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  *module = reinterpret_cast<CUmodule>(*state.modules.insert(new_handle()).first);
  return CUDA_SUCCESS;
}

ENTRY(cuModuleUnload, CUmodule module) {
  ENTER("cuModuleUnload", kContextEvenIfFailed);
  if (state.modules.erase(reinterpret_cast<uint64_t>(module))) return state.sticky;
  return violation("unloading an unknown module");
}

ENTRY(cuModuleGetFunction, CUfunction* function, CUmodule module, const char* name) {
  ENTER("cuModuleGetFunction", kContext);
  *function = reinterpret_cast<CUfunction>(module);
  return std::string(name) == "copy_spans" ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

ENTRY(cuLaunchKernel, CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
      unsigned, unsigned, unsigned, CUstream handle, void** arguments, void**) {
  ENTER("cuLaunchKernel", kContext);
  FIND_STREAM(stream, handle);
  const auto table = *static_cast<uint64_t*>(arguments[0]);
  const auto count = *static_cast<unsigned*>(arguments[1]);
  if (!state.modules.contains(reinterpret_cast<uint64_t>(function)) || blocks == 0 ||
      threads == 0 || threads > 1024 || classify(table, count * sizeof(Span)) == Kind::kUnusable) {
    return violation("a launch has the wrong function, shape or arguments");
  }
  note_size("launch", blocks);
  const auto* spans = static_cast<const Span*>(pointer(table));
  const unsigned copied = count - (state.settings["kernel"] == kKernelWrong);
  return enqueue_copies(*stream, {spans, spans + count}, "kernel_microseconds", [=] {
    kernel::launch(blocks, threads, static_cast<kernel::KernelSpan*>(pointer(table)), copied);
  });
}
