// Many threads on one disk store, for ThreadSanitizer. Usage: disk_stress FOLDER
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>

#include "disk/store.h"

using namespace kvflow::disk;

namespace {

constexpr uint64_t kQuota = 1 << 20;
constexpr uint64_t kSharedPages = 300;
constexpr int kThreads = 4;

thread_local bool reads_hang = false;
std::atomic<bool> a_read_hangs = false;
std::atomic<uint64_t> verified_pages = 0;

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

struct alignas(kBlock) TestPage {
  uint8_t bytes[5 * kBlock];
  Key key{};
  uint64_t address = reinterpret_cast<uint64_t>(bytes);
  uint64_t size;
  uint8_t filling;

  explicit TestPage(uint64_t number)
      : size(1 + number * 7919 % sizeof bytes), filling(static_cast<uint8_t>(number % 255 + 1)) {
    std::memcpy(key.data(), &number, sizeof number);
  }

  bool write(Store& store, uint64_t rank, bool pinned = false) {
    bool stored;
    std::memset(bytes, filling, sizeof bytes);
    store.write({{&key, 1}, &address, &size}, &rank, pinned, store.epoch(), &stored);
    return stored;
  }

  bool read(Store& store) {
    bool verified;
    std::memset(bytes, 0, sizeof bytes);
    store.read({{&key, 1}, &address, &size}, &verified);
    const bool right = bytes[0] == filling && std::memcmp(bytes, bytes + 1, size - 1) == 0;
    require(!verified || right, "a verified page has the right bytes");
    verified_pages += verified;
    return verified;
  }
};

void churn(Store& store, int seed) {
  std::mt19937 random(seed);
  TestPage own(kSharedPages + seed);
  bool pinned = false;
  for (uint64_t step = 0; step < 1500; ++step) {
    TestPage page(random() % kSharedPages);
    const unsigned choice = random() % 200;
    bool found;
    if (choice < 80) {
      page.write(store, step);
    } else if (choice < 150) {
      page.read(store);
    } else if (choice < 170) {
      store.touch({&page.key, 1}, &step);
      store.contains({&page.key, 1}, &found);
      require(store.usage().used_bytes <= kQuota, "the quota holds");
    } else if (choice < 180) {
      store.discard({&page.key, 1});
    } else if (choice < 190) {
      require(!pinned || own.read(store), "a pinned page stays readable");
    } else if (choice < 196) {
      store.discard({&own.key, 1});
      pinned = own.write(store, 0, true);
    } else if (choice < 199) {
      store.resize(kQuota / 2 + random() % (kQuota / 2));
    } else if (random() % 4 == 0) {
      store.begin_clear();
      store.finish_clear();
    }
  }
}

}  // namespace

// Takes the place of the C library's, so that one thread's read can hang below the store.
extern "C" ssize_t preadv(int file, const iovec* parts, int count, off_t offset) {
  if (std::exchange(reads_hang, false)) {
    a_read_hangs = true;
    a_read_hangs.notify_all();
    a_read_hangs.wait(true);
  }
  return syscall(SYS_preadv, file, parts, count, offset, 0);
}

int main(int, char** arguments) {
  Store store(arguments[1], kQuota, 1, true);
  require(TestPage(0).write(store, 0), "an empty store takes a page");
  std::thread hung([&] {
    reads_hang = true;
    TestPage(0).read(store);
  });
  a_read_hangs.wait(false);

  std::vector<std::thread> threads;
  for (int seed = 0; seed < kThreads; ++seed) threads.emplace_back(churn, std::ref(store), seed);
  for (std::thread& thread : threads) thread.join();
  a_read_hangs = false;
  a_read_hangs.notify_all();
  hung.join();

  require(verified_pages > 100, "pages were served while a read hung");
  require(store.usage().errors == 0, "no race was taken for damage");
  store.close();
  std::puts("ok");
}
