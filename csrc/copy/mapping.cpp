#include "copy/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

namespace kvflow::copy {
namespace {

constexpr size_t kHugePageBytes = 2 << 20;
constexpr size_t kPopulateStepBytes = 8 << 20;  // Other threads' mmap calls wait for one step.
constexpr int kPopulateWrite = 23;              // MADV_POPULATE_WRITE, which older headers lack.
const size_t kPageBytes = sysconf(_SC_PAGESIZE);

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

char* reserve(void* hint, size_t bytes) {
  void* const start =
      mmap(hint, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  return static_cast<char*>(start);
}

}  // namespace

Mapping::Mapping(size_t reserved, uintptr_t hint) : reserved_(round_up(reserved, kHugePageBytes)) {
  base_ = reserve(reinterpret_cast<void*>(hint), reserved_ + kHugePageBytes);
  start_ = reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(base_), kHugePageBytes));
  advise();
}

Mapping::~Mapping() { munmap(base_, reserved_ + kHugePageBytes); }

void Mapping::extend(size_t reserved) {
  if (reserved <= reserved_) return;
  const size_t added = round_up(reserved, kHugePageBytes) - reserved_;
  char* const end = base_ + reserved_ + kHugePageBytes;
  if (char* const start = reserve(end, added); start != end) {
    munmap(start, added);
    throw std::system_error(EADDRINUSE, std::generic_category(), "mmap");
  }
  reserved_ += added;
  advise();
}

void Mapping::hide_from_forks() {
  hidden_from_forks_ = true;
  advise();
}

void Mapping::advise() {
  madvise(start_, reserved_, MADV_DONTDUMP);
  if (hidden_from_forks_) madvise(start_, reserved_, MADV_DONTFORK);
}

void Mapping::populate(size_t begin, size_t end) {
  madvise(start_, end / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
  const size_t last = round_up(end, kPageBytes);
  for (size_t at = round_up(begin, kPageBytes); at < last; at += kPopulateStepBytes) {
    const size_t bytes = std::min(kPopulateStepBytes, last - at);
    if (madvise(start_ + at, bytes, kPopulateWrite) == 0) continue;
    if (const int error = errno; error == ENOMEM) {
      discard(begin, end);
      throw std::system_error(error, std::generic_category(), "madvise");
    }
    // Linux before 5.14.
    for (size_t i = 0; i < bytes; i += kPageBytes) static_cast<volatile char*>(start_)[at + i] = 0;
  }
}

void Mapping::discard(size_t begin, size_t end) {
  const size_t first = round_up(begin, kPageBytes);
  std::memset(start_ + begin, 0, first - begin);
  madvise(start_ + first, round_up(end, kPageBytes) - first, MADV_DONTNEED);
}

}  // namespace kvflow::copy
