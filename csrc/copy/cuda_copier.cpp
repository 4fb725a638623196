#include "copy/cuda_copier.h"

#include <algorithm>
#include <cstring>

namespace kvflow::copy {
namespace {

constexpr size_t kKernelMinSpans = 32;
constexpr unsigned kKernelThreads = 512;
constexpr size_t kSpansPerSlot = StagingRing::kSlotBytes / sizeof(Span);

// Null, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
bool is_default(Stream stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }

size_t divide_up(size_t value, size_t unit) { return (value + unit - 1) / unit; }

// Moves sources from the back of `rest` into the slots, and returns the copies out of the slots.
std::vector<Span> stage(std::vector<Span>& rest, const StagingRing::Slots& slots) {
  std::vector<Span> staged;
  for (const uint64_t slot : slots) {
    for (uint64_t used = 0; used < StagingRing::kSlotBytes && !rest.empty();) {
      Span& span = rest.back();
      const uint64_t bytes = std::min(span.bytes, StagingRing::kSlotBytes - used);
      std::memcpy(reinterpret_cast<void*>(slot + used), reinterpret_cast<void*>(span.source),
                  bytes);
      staged.push_back({slot + used, span.destination, bytes});
      span = {span.source + bytes, span.destination + bytes, span.bytes - bytes};
      used += bytes;
      if (span.bytes == 0) rest.pop_back();
    }
  }
  return staged;
}

}  // namespace

CudaCopier::CudaCopier(const Driver& driver, std::shared_ptr<Completions> completions,
                       std::shared_ptr<Pieces> pieces, std::array<Stream, kRoutes> side_streams,
                       uint64_t ring_address, uint64_t ring_bytes, Limits limits)
    : driver_(driver),
      limits_(limits),
      completions_(std::move(completions)),
      pieces_(std::move(pieces)),
      sides_{{{side_streams[0]}, {side_streams[1]}, {side_streams[2]}}},
      ring_(ring_address, ring_bytes),
      waiter_(driver_, ring_) {}

Status CudaCopier::copy(Ticket ticket, Route route, std::span<const Span> spans) {
  return start(ticket, route, [&] { return enqueue(route, spans); });
}

Status CudaCopier::zero(Ticket ticket, std::span<const Span> spans) {
  return start(ticket, Route::kDeviceToDevice,
               [&] { return enqueue_zeros({spans.begin(), spans.end()}); });
}

Status CudaCopier::start(Ticket ticket, Route route,
                         const std::function<Enqueued()>& enqueue_work) {
  const ContextScope scope(driver_);
  if (scope.status() != 0) return scope.status();
  const Stream stream = side(route).stream;
  if (route != Route::kHostToDevice) {
    if (const Status status = follow_fences(side(route))) return status;
  }
  Event event;
  if (const Status status = waiter_.take_event(event)) return status;
  Enqueued enqueued = enqueue_work();
  if (enqueued.status != 0 && !enqueued.started) {
    waiter_.give_back(event);
    ring_.give_back(enqueued.slots);
    return enqueued.status;
  }
  watch(stream, {.event = event,
                 .own_stream = stream,
                 .slots = std::move(enqueued.slots),
                 .report = std::make_shared<Report>(*completions_, ticket, enqueued.status)});
  return 0;
}

Status CudaCopier::fence(Ticket ticket, Stream stream) {
  const ContextScope scope(driver_);
  if (scope.status() != 0) return scope.status();
  if (const Status status = check_callers(stream)) return status;
  Event event;
  if (const Status status = waiter_.take_event(event)) return status;
  if (const Status status = driver_.event_record(event, stream)) {
    waiter_.give_back(event);
    return status;
  }
  waiter_.watch(stream, {.event = event,
                         .fence_number = ++fences_,
                         .report = std::make_shared<Report>(*completions_, ticket, 0)});
  return 0;
}

Status CudaCopier::upload(Ticket ticket, Stream stream, std::span<const Span> spans,
                          std::chrono::milliseconds patience) {
  const auto report = std::make_shared<Report>(*completions_, ticket, 0);
  const ContextScope scope(driver_);
  if (scope.status() != 0) return scope.status();
  if (const Status status = check_callers(stream)) return status;

  std::vector<Span> rest = pieces_->cut(spans).spans;
  uint64_t total = 0;
  for (const Span& span : rest) total += span.bytes;
  for (size_t needed = divide_up(total, StagingRing::kSlotBytes); needed > 0;) {
    // A quarter of the ring at a time, so that staging one part overlaps sending the last.
    const size_t count = std::min(needed, divide_up(ring_.capacity(), 4));
    StagingRing::Slots slots = ring_.take(count, patience);
    if (slots.empty()) return kRingFull;
    needed -= count;
    Event event;
    if (const Status status = waiter_.take_event(event)) {
      ring_.give_back(slots);
      return status;
    }
    const Status status = enqueue_copies(stream, stage(rest, slots)).status;
    watch(stream, {.event = event, .slots = std::move(slots), .report = report});
    if (status != 0) return status;
  }
  return 0;
}

Status CudaCopier::copy_now(Route route, std::span<const Span> spans) {
  const ContextScope scope(driver_);
  if (scope.status() != 0) return scope.status();
  const Enqueued enqueued = enqueue(route, spans);
  const Status waited = driver_.stream_synchronize(side(route).stream);
  ring_.give_back(enqueued.slots);
  return waited != 0 ? waited : enqueued.status;
}

void CudaCopier::use_kernel(Route route, Function kernel, uint64_t max_bytes) {
  side(route).kernel = kernel;
  side(route).kernel_max_bytes = max_bytes;
}

// An event recorded during a capture belongs to the graph, and could never be waited for.
Status CudaCopier::check_callers(Stream stream) {
  int capturing = 0;
  if (const Status status = driver_.stream_is_capturing(stream, &capturing)) return status;
  return capturing ? kCapturing : 0;
}

Status CudaCopier::follow_fences(Side& side) {
  if (side.fences_followed == fences_) return 0;
  for (Event event : waiter_.fences_after(side.fences_followed)) {
    if (const Status status = driver_.stream_wait_event(side.stream, event, 0)) return status;
  }
  side.fences_followed = fences_;
  return 0;
}

CudaCopier::Enqueued CudaCopier::enqueue(Route route, std::span<const Span> spans) {
  const Side& chosen = side(route);
  const Pieces::Cut cut = pieces_->cut(spans);
  // A kernel faults on host memory that is not pinned, and only our own is known to be.
  const bool reachable = (route != Route::kHostToDevice || cut.sources_known) &&
                         (route != Route::kDeviceToHost || cut.destinations_known);
  const auto small = [&](const Span& span) { return span.bytes <= chosen.kernel_max_bytes; };
  if (reachable && cut.spans.size() >= kKernelMinSpans && std::ranges::all_of(cut.spans, small)) {
    StagingRing::Slots slots = ring_.take(divide_up(cut.spans.size(), kSpansPerSlot), {});
    if (!slots.empty()) return enqueue_kernel(chosen, cut.spans, std::move(slots));
  }
  return enqueue_copies(chosen.stream, cut.spans);
}

// The driver has no batched form of this, so neighbours share a call.
CudaCopier::Enqueued CudaCopier::enqueue_zeros(std::vector<Span> spans) {
  std::ranges::sort(spans, {}, &Span::destination);
  std::vector<Span> runs;
  for (const Span& span : spans) {
    if (!runs.empty() && runs.back().destination + runs.back().bytes == span.destination)
      runs.back().bytes += span.bytes;
    else
      runs.push_back(span);
  }
  const Stream stream = side(Route::kDeviceToDevice).stream;
  const Pieces::Cut cut = pieces_->cut(runs);
  Enqueued enqueued;
  for (const Span& run : cut.spans) {
    if ((enqueued.status = driver_.set_bytes(run.destination, 0, run.bytes, stream)) != 0) break;
    enqueued.started = true;
  }
  return enqueued;
}

CudaCopier::Enqueued CudaCopier::enqueue_copies(Stream stream, std::span<const Span> spans) {
  const bool batched = !is_default(stream) && (driver_.copy_batch_13 || driver_.copy_batch_12_8);
  for (size_t sent = 0; sent < spans.size();) {
    const size_t count = batched ? std::min(limits_.batch, spans.size() - sent) : 1;
    const Span& first = spans[sent];
    const Status status =
        count > 1 ? enqueue_batch(stream, spans.subspan(sent, count))
                  : driver_.copy_one(first.destination, first.source, first.bytes, stream);
    // The driver does not promise that a failed batch started nothing.
    if (status != 0) return {status, sent > 0 || count > 1};
    sent += count;
  }
  return {0, true};
}

Status CudaCopier::enqueue_batch(Stream stream, std::span<const Span> spans) {
  const size_t count = spans.size();
  std::vector<uint64_t> sources(count), destinations(count);
  std::vector<size_t> bytes(count);
  for (size_t i = 0; i < count; ++i) {
    sources[i] = spans[i].source;
    destinations[i] = spans[i].destination;
    bytes[i] = spans[i].bytes;
  }
  BatchAttributes attributes;
  size_t first = 0, failed_index = 0;
  return driver_.copy_batch_13
             ? driver_.copy_batch_13(destinations.data(), sources.data(), bytes.data(), count,
                                     &attributes, &first, 1, stream)
             : driver_.copy_batch_12_8(destinations.data(), sources.data(), bytes.data(), count,
                                       &attributes, &first, 1, &failed_index, stream);
}

CudaCopier::Enqueued CudaCopier::enqueue_kernel(const Side& side, std::span<const Span> spans,
                                                StagingRing::Slots slots) {
  Enqueued enqueued{.slots = std::move(slots)};
  for (uint64_t slot : enqueued.slots) {
    auto count = static_cast<unsigned>(std::min(spans.size(), kSpansPerSlot));
    std::memcpy(reinterpret_cast<void*>(slot), spans.data(), count * sizeof(Span));
    spans = spans.subspan(count);
    void* arguments[] = {&slot, &count};
    const unsigned blocks = std::min(count, limits_.kernel_blocks);
    enqueued.status = driver_.launch_kernel(side.kernel, blocks, 1, 1, kKernelThreads, 1, 1, 0,
                                            side.stream, arguments, nullptr);
    if (enqueued.status != 0) break;
    enqueued.started = true;
  }
  return enqueued;
}

// Copies are running by now, so they must be waited for even if no event can mark their end.
void CudaCopier::watch(Stream stream, EventWaiter::Work work) {
  if (driver_.event_record(work.event, stream) != 0) {
    waiter_.give_back(std::exchange(work.event, nullptr));
  }
  waiter_.watch(stream, std::move(work));
}

}  // namespace kvflow::copy
