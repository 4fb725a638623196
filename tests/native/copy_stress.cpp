// Drives the copy threads and the CUDA waiter without Python, for ThreadSanitizer to watch.
#include <poll.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <string>

#include "copy/cuda_copier.h"
#include "copy/host_copier.h"

using namespace kvflow::copy;

// The stand-in driver, linked in so that its threads are watched too.
extern "C" {
int cuGetProcAddress_v2(const char*, void**, int, uint64_t, void*);
int64_t standin_stream_create(int64_t blocking);
int64_t standin_live(const char*);
int64_t standin_take_violations(char*, int64_t);
void standin_reset();
}

namespace {

constexpr size_t kCells = 3, kCellBytes = 5 << 20;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::exit(1);
}

uintptr_t lookup(const char* name, int version) {
  void* address = nullptr;
  cuGetProcAddress_v2(name, &address, version, 0, nullptr);
  return reinterpret_cast<uintptr_t>(address);
}

template <typename... Arguments>
void call(const char* name, Arguments... arguments) {
  require(reinterpret_cast<int (*)(Arguments...)>(lookup(name, 12000))(arguments...) == 0, name);
}

uint64_t address_of(const std::vector<char>& bytes) {
  return reinterpret_cast<uint64_t>(bytes.data());
}

Completions::Ended wait_for_some(Completions& completions) {
  pollfd watched{completions.descriptor(), POLLIN, 0};
  require(poll(&watched, 1, 60'000) == 1, "a wake-up was lost");
  return completions.take();
}

// Keeps one copy going in each cell. A cell is read and rewritten the moment that its copy is
// reported, so a report that comes early is a data race.
template <typename Start>
void churn(Completions& completions, std::vector<char>& from, std::vector<char>& to,
           size_t max_bytes, int rounds, Start start) {
  std::mt19937 random(1);
  std::map<Ticket, size_t> running;
  const auto begin = [&](size_t cell) {
    const size_t bytes = max_bytes - random() % (max_bytes / 2), at = cell * kCellBytes;
    const size_t first = 1 + random() % (bytes - 1);
    std::fill_n(from.data() + at, bytes, static_cast<char>(random()));
    const uint64_t source = address_of(from) + at, destination = address_of(to) + at;
    running[cell] = bytes;
    start(cell, std::vector<Span>{{source, destination, first},
                                  {source + first, destination + first, bytes - first}});
  };
  for (size_t cell = 0; cell < kCells; ++cell) begin(cell);
  while (!running.empty()) {
    for (const auto& [cell, status] : wait_for_some(completions)) {
      require(status == 0, "work failed");
      if (cell >= kCells) continue;
      const size_t at = cell * kCellBytes;
      require(std::equal(from.data() + at, from.data() + at + running.at(cell), to.data() + at),
              "wrong bytes");
      running.erase(cell);
      if (rounds-- > 0) begin(cell);
    }
  }
}

void stress_host(std::vector<char>& from, std::vector<char>& to) {
  const auto completions = std::make_shared<Completions>();
  HostCopier copier(completions, 4);
  churn(*completions, from, to, kCellBytes, 30, [&](Ticket ticket, const std::vector<Span>& spans) {
    require(copier.submit(ticket, spans), "a large batch ran inline");
  });

  for (Ticket cell = 0; cell < kCells; ++cell) {
    const uint64_t at = cell * kCellBytes;
    const Span whole{address_of(from) + at, address_of(to) + at, kCellBytes};
    copier.submit(cell, {&whole, 1});
  }
  copier.stop();
  require(completions->take().size() == kCells, "stopping lost or repeated a report");
}

void stress_cuda(std::vector<char>& from, std::vector<char>& to) {
  Context context;
  call("cuDevicePrimaryCtxRetain", &context, 0);
  call("cuCtxSetCurrent", context);
  std::array<Stream, kRoutes> sides;
  for (Stream& stream : sides) call("cuStreamCreate", &stream, 1u);
  std::vector<char> ring(4 * StagingRing::kSlotBytes);
  for (auto* bytes : {&from, &to, &ring}) {
    call("cuMemHostRegister", static_cast<void*>(bytes->data()), bytes->size(), 0u);
  }
  std::array<Stream, 3> callers;
  for (Stream& stream : callers) stream = reinterpret_cast<Stream>(standin_stream_create(0));

  const auto completions = std::make_shared<Completions>();
  CudaCopier copier(Driver(lookup, context), completions, std::make_shared<Pieces>(), sides,
                    address_of(ring), ring.size(), {.batch = 2, .kernel_blocks = 1});
  size_t turn = 0;
  churn(*completions, from, to, 200 << 10, 600, [&](Ticket ticket, const std::vector<Span>& spans) {
    const Stream caller = callers[++turn % callers.size()];
    require(copier.fence(kCells + turn, caller) == 0, "fence");
    const Status status = turn % 4 == kRoutes
                              ? copier.upload(ticket, caller, spans, std::chrono::seconds(60))
                              : copier.copy(ticket, static_cast<Route>(turn % 4), spans);
    require(status == 0, "enqueue");
  });
  copier.waiter().stop();
  char text[256] = {};
  require(standin_take_violations(text, sizeof text - 1) == 0, text);
  require(standin_live("events") == 0, "events were leaked");
  standin_reset();
}

}  // namespace

int main() {
  std::vector<char> from(kCells * kCellBytes), to(from.size());
  stress_host(from, to);
  stress_cuda(from, to);
  std::puts("ok");
}
