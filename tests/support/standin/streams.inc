// Streams, each run by a thread of its own, and events.

constexpr uint64_t kLegacyStream = 1, kPerThreadStream = 2;

static void serve(Stream& stream) {
  Lock lock(state.mutex);
  while (true) {
    state.changed.wait(lock, [&] {
      if (state.stopping) return true;
      if (stream.queue.empty()) return stream.destroyed;
      return state.sticky || !stream.queue.front().ready || stream.queue.front().ready();
    });
    if (state.stopping || stream.queue.empty()) return;
    const Operation& operation = stream.queue.front();
    if (!state.sticky && operation.run && (!operation.valid || operation.valid())) {
      ++state.running;
      lock.unlock();
      operation.run();
      lock.lock();
      --state.running;
    }
    if (operation.ended) *operation.ended = true;
    stream.queue.pop_front();
    state.changed.notify_all();
  }
}

static void start_stream(uint64_t handle, bool callers, bool blocking) {
  Stream& stream = *(state.streams[handle] = std::make_unique<Stream>());
  stream.callers = callers;
  stream.blocking = blocking;
  stream.thread = std::thread(serve, std::ref(stream));
}

uint64_t standin::create_stream(bool callers, bool blocking) {
  const uint64_t handle = new_handle();
  start_stream(handle, callers, blocking);
  return handle;
}

static uint64_t per_thread_stream() {
  static thread_local const uint64_t thread = new_handle();
  uint64_t& handle = state.per_thread_streams[thread];
  return handle ? handle : handle = create_stream(true, true);
}

Stream* standin::find_stream(CUstream stream) {
  uint64_t handle = reinterpret_cast<uint64_t>(stream);
  if (handle == kPerThreadStream) handle = per_thread_stream();
  if (handle == 0) handle = kLegacyStream;
  if (handle == kLegacyStream && !state.streams.contains(handle)) start_stream(handle, true, false);
  const auto found = state.streams.find(handle);
  return found == state.streams.end() || found->second->destroyed ? nullptr : found->second.get();
}

static bool is_legacy(const Stream& stream) {
  const auto legacy = state.streams.find(kLegacyStream);
  return legacy != state.streams.end() && legacy->second.get() == &stream;
}

// The legacy stream cannot be used while a stream that it would wait for is capturing.
static bool joins_a_capture(const Stream& stream) {
  return is_legacy(stream) && std::ranges::any_of(state.streams, [](const auto& one) {
           return one.second->blocking && one.second->capturing;
         });
}

void standin::enqueue(Stream& stream, Operation operation) {
  for (const auto& [handle, other] : state.streams) {
    const bool ordered = is_legacy(stream) ? other->blocking : stream.blocking && is_legacy(*other);
    if (!ordered || other->queue.empty()) continue;
    auto ended = std::make_shared<bool>(false);
    other->queue.push_back({.ended = ended});
    stream.queue.push_back({.ready = [ended] { return *ended; }});
  }
  stream.queue.push_back(std::move(operation));
  state.changed.notify_all();
}

static std::shared_ptr<bool> mark(Stream& stream) {
  auto ended = std::make_shared<bool>(false);
  enqueue(stream, {.ended = ended});
  return ended;
}

static CUresult wait_for(Lock& lock, std::shared_ptr<bool> ended) {
  state.changed.wait(lock, [&] { return state.sticky ? state.running == 0 : *ended; });
  return state.sticky;
}

CUresult standin::synchronize(Lock& lock, Stream& stream) { return wait_for(lock, mark(stream)); }

#define FIND_STREAM(stream, handle)              \
  Stream* const stream = find_stream(handle);    \
  if (!stream) return CUDA_ERROR_INVALID_HANDLE; \
  if (joins_a_capture(*stream))                  \
  return violation("the legacy stream broke a graph capture", CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)

#define FIND_EVENT(event, handle)                                           \
  const auto event = state.events.find(reinterpret_cast<uint64_t>(handle)); \
  if (event == state.events.end()) return violation("an unknown event", CUDA_ERROR_INVALID_HANDLE)

ENTRY(cuStreamCreate, CUstream* stream, unsigned flags) {
  ENTER("cuStreamCreate", kContext);
  if (flags != CU_STREAM_NON_BLOCKING) return violation("a side stream waits for the default one");
  *stream = reinterpret_cast<CUstream>(create_stream(false));
  return CUDA_SUCCESS;
}

ENTRY(cuStreamDestroy, CUstream handle) {
  ENTER("cuStreamDestroy", kContextEvenIfFailed);
  Stream* const stream = find_stream(handle);
  if (!stream) return violation("destroying an unknown stream", CUDA_ERROR_INVALID_HANDLE);
  stream->destroyed = true;
  state.changed.notify_all();
  return state.sticky;
}

ENTRY(cuStreamIsCapturing, CUstream handle, CUstreamCaptureStatus* status) {
  ENTER("cuStreamIsCapturing", kContext);
  const Stream* const stream = find_stream(handle);
  if (!stream) return CUDA_ERROR_INVALID_HANDLE;
  if (joins_a_capture(*stream)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;  // Harmless, only here.
  *status = stream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

ENTRY(cuStreamSynchronize, CUstream handle) {
  ENTER("cuStreamSynchronize", kContext);
  FIND_STREAM(stream, handle);
  return synchronize(lock, *stream);
}

ENTRY(cuCtxSynchronize, void) {
  ENTER("cuCtxSynchronize", kContext);
  std::vector<std::shared_ptr<bool>> marks;
  for (const auto& [handle, stream] : state.streams) {
    if (!stream->queue.empty()) marks.push_back(mark(*stream));
  }
  for (const auto& ended : marks) wait_for(lock, ended);
  return state.sticky;
}

ENTRY(cuStreamWaitEvent, CUstream handle, CUevent event_handle, unsigned) {
  ENTER("cuStreamWaitEvent", kContext);
  FIND_STREAM(stream, handle);
  FIND_EVENT(event, event_handle);
  enqueue(*stream, {.ready = [ended = event->second] { return *ended; }});
  return CUDA_SUCCESS;
}

ENTRY(cuEventCreate, CUevent* event, unsigned flags) {
  ENTER("cuEventCreate", kContext);
  if (!(flags & CU_EVENT_BLOCKING_SYNC)) return violation("waiting for this event would spin");
  const uint64_t handle = new_handle();
  state.events[handle] = std::make_shared<bool>(true);
  *event = reinterpret_cast<CUevent>(handle);
  return CUDA_SUCCESS;
}

ENTRY(cuEventDestroy, CUevent handle) {
  ENTER("cuEventDestroy", kContextEvenIfFailed);
  FIND_EVENT(event, handle);
  state.events.erase(event);
  return state.sticky;
}

ENTRY(cuEventRecord, CUevent event_handle, CUstream handle) {
  ENTER("cuEventRecord", kContext);
  FIND_STREAM(stream, handle);
  FIND_EVENT(event, event_handle);
  if (stream->capturing) return violation("an event was recorded into a graph");
  event->second = mark(*stream);
  return CUDA_SUCCESS;
}

ENTRY(cuEventSynchronize, CUevent handle) {
  ENTER("cuEventSynchronize", kContext);
  FIND_EVENT(event, handle);
  return wait_for(lock, event->second);
}
