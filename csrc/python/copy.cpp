#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "copy/cuda_copier.h"
#include "copy/host_copier.h"
#include "copy/mapping.h"
#include "python/without_gil.h"

namespace nb = nanobind;

namespace kvflow {
namespace {

using namespace copy;
using SpanArray = nb::ndarray<const uint64_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;
using RangeArray = nb::ndarray<const int64_t, nb::shape<-1, 2>, nb::c_contig, nb::device::cpu>;

std::span<const Span> spans_of(const SpanArray& array) {
  return {reinterpret_cast<const Span*>(array.data()), array.shape(0)};
}

// The (offset, bytes) ranges of one buffer of `size` bytes, as copies to the same place in another.
std::vector<Span> mirror_spans(const RangeArray& ranges, uint64_t from, uint64_t to, int64_t size) {
  std::vector<Span> spans;
  spans.reserve(ranges.shape(0));
  for (size_t i = 0; i < ranges.shape(0); ++i) {
    const int64_t offset = ranges(i, 0), bytes = ranges(i, 1);
    if (offset < 0 || bytes < 0 || bytes > size - offset) throw nb::index_error();
    if (bytes > 0) spans.push_back({from + offset, to + offset, static_cast<uint64_t>(bytes)});
  }
  return spans;
}

void bind_host(nb::module_ module) {
  module.attr("ABANDONED") = kAbandoned;
  module.def("keep_forever", [](nb::handle object) { object.inc_ref(); });
  module.def("copy_ranges", [](const RangeArray& ranges, uint64_t from, uint64_t to, int64_t size) {
    for (const Span& span : mirror_spans(ranges, from, to, size)) {
      std::memcpy(reinterpret_cast<void*>(span.destination), reinterpret_cast<void*>(span.source),
                  span.bytes);
    }
  });

  nb::class_<Completions>(module, "Completions")
      .def(nb::init<>())
      .def_prop_ro("descriptor", &Completions::descriptor)
      .def("take", &Completions::take);

  nb::class_<Mapping>(module, "Mapping")
      .def(nb::init<size_t, uintptr_t>())
      .def_prop_ro("address", &Mapping::address)
      .def_prop_ro("reserved", &Mapping::reserved)
      .def("extend", &Mapping::extend)
      .def("hide_from_forks", &Mapping::hide_from_forks)
      .def("populate", &Mapping::populate, WithoutGil())
      .def("discard", &Mapping::discard, WithoutGil());

  nb::class_<HostCopier>(module, "HostCopier")
      .def(nb::init<std::shared_ptr<Completions>, int>())
      .def("submit", [](HostCopier& self, Ticket ticket,
                        const SpanArray& spans) { return self.submit(ticket, spans_of(spans)); })
      .def("stop", &HostCopier::stop, WithoutGil());
}

#define KVFLOW_KERNEL(...) #__VA_ARGS__
constexpr const char* kKernelSource =
#include "copy/copy_kernel.inc"
    ;

Stream stream_of(uintptr_t handle) { return reinterpret_cast<Stream>(handle); }

void bind_cuda(nb::module_ module) {
  module.attr("CAPTURING") = kCapturing;
  module.attr("RING_FULL") = kRingFull;
  module.attr("KERNEL_SOURCE") = kKernelSource;

  nb::class_<Pieces>(module, "Pieces")
      .def(nb::init<>())
      .def("add", &Pieces::add)
      .def("remove", &Pieces::remove);

  // A driver call may wait for another thread's Python callback, so none is made with the GIL.
  nb::class_<CudaCopier>(module, "CudaCopier")
      .def("__init__",
           [](CudaCopier* self, const Driver::Lookup& lookup, uintptr_t context,
              std::shared_ptr<Completions> completions, std::shared_ptr<Pieces> pieces,
              std::array<uintptr_t, kRoutes> streams, uint64_t ring_address, uint64_t ring_bytes,
              size_t max_batch, unsigned kernel_blocks) {
             new (self)
                 CudaCopier(Driver(lookup, reinterpret_cast<Context>(context)),
                            std::move(completions), std::move(pieces),
                            {stream_of(streams[0]), stream_of(streams[1]), stream_of(streams[2])},
                            ring_address, ring_bytes, {max_batch, kernel_blocks});
           })
      .def(
          "copy",
          [](CudaCopier& self, Ticket ticket, int route, const SpanArray& spans) {
            return self.copy(ticket, Route{route}, spans_of(spans));
          },
          WithoutGil())
      .def(
          "zero",
          [](CudaCopier& self, Ticket ticket, const SpanArray& spans) {
            return self.zero(ticket, spans_of(spans));
          },
          WithoutGil())
      .def(
          "fence",
          [](CudaCopier& self, Ticket ticket, uintptr_t stream) {
            return self.fence(ticket, stream_of(stream));
          },
          WithoutGil())
      .def(
          "upload",
          [](CudaCopier& self, Ticket ticket, uintptr_t stream, const RangeArray& ranges,
             uint64_t from, uint64_t to, int64_t size, int64_t patience_milliseconds) {
            return self.upload(ticket, stream_of(stream), mirror_spans(ranges, from, to, size),
                               std::chrono::milliseconds(patience_milliseconds));
          },
          WithoutGil())
      .def(
          "copy_now",
          [](CudaCopier& self, int route, const SpanArray& spans) {
            return self.copy_now(Route{route}, spans_of(spans));
          },
          WithoutGil())
      .def("use_kernel",
           [](CudaCopier& self, int route, uintptr_t kernel, uint64_t max_bytes) {
             self.use_kernel(Route{route}, reinterpret_cast<Function>(kernel), max_bytes);
           })
      .def_prop_ro("failure", [](CudaCopier& self) { return self.waiter().failure(); })
      .def_prop_ro("idle", [](CudaCopier& self) { return self.waiter().idle(); })
      .def("stop", [](CudaCopier& self) { self.waiter().stop(); }, WithoutGil());
}

}  // namespace

void bind_dlpack(nb::module_ module);

void bind_copy(nb::module_ module) {
  bind_dlpack(module);
  bind_host(module);
  bind_cuda(module);
}

}  // namespace kvflow
