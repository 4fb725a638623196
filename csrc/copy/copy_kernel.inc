// The batched copy kernel. The includer defines KVFLOW_KERNEL: the module turns this text into a
// string for NVRTC, and the tests compile it for the CPU.
//
// Blocks take spans in turn. A block's threads move 16 bytes each where source and destination are
// aligned alike, and single bytes at the ends and everywhere else.
// clang-format off: it cannot lay out a macro argument that holds declarations.
KVFLOW_KERNEL(
  struct KernelSpan {
    const unsigned char* source;
    unsigned char* destination;
    unsigned long long bytes;
  };

  extern "C" __global__ void copy_spans(const KernelSpan* spans, unsigned count) {
    typedef unsigned long long Size;
    for (unsigned index = blockIdx.x; index < count; index += gridDim.x) {
      const KernelSpan span = spans[index];
      const Size misalignment = (Size)span.source % 16;
      Size head = (16 - misalignment) % 16;
      if (misalignment != (Size)span.destination % 16 || head > span.bytes) head = span.bytes;
      const Size vectors = (span.bytes - head) / 16;

      for (Size at = threadIdx.x; at < head; at += blockDim.x) {
        span.destination[at] = span.source[at];
      }
      for (Size at = threadIdx.x; at < vectors; at += blockDim.x) {
        ((uint4*)(span.destination + head))[at] = ((const uint4*)(span.source + head))[at];
      }
      for (Size at = head + 16 * vectors + threadIdx.x; at < span.bytes; at += blockDim.x) {
        span.destination[at] = span.source[at];
      }
    }
  }
)
