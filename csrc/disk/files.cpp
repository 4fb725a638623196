#include "disk/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstring>
#include <system_error>
#include <vector>

namespace kvflow::disk {
namespace {

constexpr int kOpenFlags = O_RDWR | O_CLOEXEC | O_NOFOLLOW;

// A file that is absent, and not to be created, gives a closed descriptor.
Descriptor open_file(const std::string& folder, const char* name, bool create) {
  Descriptor file(::open((folder + "/" + name).c_str(), kOpenFlags | (create ? O_CREAT : 0), 0600));
  if (file < 0 && (create || errno != ENOENT)) {
    const int error = errno;
    check(error, std::string("open ") + name);
  };
  return file;
}

uint64_t size_of(int file) {
  struct stat status;
  return ::fstat(file, &status) == 0 ? status.st_size : 0;
}

int move_all(int file, Direction direction, std::span<iovec> parts, uint64_t offset) {
  while (!parts.empty()) {
    const auto call = direction == Direction::kRead ? ::preadv : ::pwritev;
    const ssize_t moved = call(file, parts.data(), static_cast<int>(parts.size()), offset);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return moved < 0 ? errno : ENODATA;
    offset += moved;
    size_t left = moved;
    for (; !parts.empty() && left >= parts[0].iov_len; parts = parts.subspan(1)) {
      left -= parts[0].iov_len;
    }
    if (left > 0) {
      parts[0] = {static_cast<char*>(parts[0].iov_base) + left, parts[0].iov_len - left};
    }
  }
  return 0;
}

int move_all(int file, Direction direction, const void* memory, size_t size, uint64_t offset) {
  iovec part{const_cast<void*>(memory), size};
  return move_all(file, direction, {&part, 1}, offset);
}

Header read_header(int file) {
  Header header{{}, 0, 0};
  move_all(file, Direction::kRead, &header, sizeof header, 0);
  return header;
}

// Whether the first block is what a crash or a truncation leaves: zeros, or the start of a header.
bool is_wiped(int file) {
  std::array<char, kBlock> block{};
  move_all(file, Direction::kRead, block.data(), kBlock, 0);
  const auto magic = Header{}.magic;
  const auto rest = std::ranges::mismatch(block, magic).in1;
  return std::all_of(rest, block.end(), [](char byte) { return byte == 0; });
}

void write_header(int file) {
  Header header;
  header.crc = header.expected_crc();
  const Header found = read_header(file);
  if (std::memcmp(&found, &header, sizeof header) == 0) return;
  std::array<uint8_t, kBlock> block{};
  std::memcpy(block.data(), &header, sizeof header);
  check(move_all(file, Direction::kWrite, block.data(), kBlock, 0), "write a header");
  // Records must never reach the disk before the header that says whose they are.
  ::fdatasync(file);
}

int shorten(int file, uint64_t blocks) {
  const uint64_t size = (1 + blocks) * kBlock;
  return size_of(file) > size && ::ftruncate(file, size) != 0 ? errno : 0;
}

}  // namespace

void check(int error, const std::string& action) {
  if (error) throw Error("cannot " + action + ": " + std::generic_category().message(error));
}

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

Files::Files(const std::string& folder, bool direct)
    : pages_(open_file(folder, kPagesFile, false)), index_(open_file(folder, kIndexFile, false)) {
  check_format();
  if (index_ < 0) index_ = open_file(folder, kIndexFile, true);
  if (::flock(index_, LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) check(errno, "lock the index");
    throw Error("it is in use by another manager or process. Give each its own folder");
  }
  if (pages_ < 0) pages_ = open_file(folder, kPagesFile, true);
  for (int file : {int{index_}, int{pages_}}) {
    ::fchmod(file, 0600);
    write_header(file);
  }
  if (direct) {
    direct_pages_ = Descriptor(::open((folder + "/" + kPagesFile).c_str(), kOpenFlags | O_DIRECT));
    direct_ = direct_pages_ >= 0;
  }
}

// Damage is told from a foreign file by what is left: either header, or any record.
void Files::check_format() const {
  bool blank = true, ours = false, current = false;
  uint32_t newer = 0, maybe_newer = 0;
  for (int file : {int{index_}, int{pages_}}) {
    // Sized first, since another process may be creating the store right now.
    if (size_of(file) == 0 || is_wiped(file)) continue;
    blank = false;
    const Header header = read_header(file);
    if (header.magic != Header{}.magic) continue;
    ours = true;
    const bool intact = header.crc == header.expected_crc();
    if (header.version > kVersion) (intact ? newer : maybe_newer) = header.version;
    current |= intact && header.version == kVersion;
  }
  if (newer || (maybe_newer && !current)) {
    throw Error("it has format version " + std::to_string(newer ? newer : maybe_newer) +
                ", and this kvflow reads version " + std::to_string(kVersion) +
                ". Upgrade kvflow, or choose another folder");
  }
  if (blank || ours) return;
  scan_index([&](uint64_t, const Record& record) { ours |= record.intact(); });
  if (!ours) {
    throw Error("its files were not written by kvflow. Remove them, or choose another folder");
  }
}

uint64_t Files::data_blocks() const { return std::max(size_of(pages_) / kBlock, uint64_t{1}) - 1; }

uint64_t Files::index_blocks() const {
  return std::min(std::max(blocks_for(size_of(index_)), uint64_t{1}) - 1, kMostIndexBlocks);
}

void Files::scan_index(const std::function<void(uint64_t, const Record&)>& visit) const {
  const uint64_t count = index_blocks();
  for (uint64_t number = 0; number < count; ++number) {
    IndexBlock block{};
    if (move_all(index_, Direction::kRead, &block, kBlock, (1 + number) * kBlock)) {
      // Shown as damage, so that the block is rewritten and cannot come back after a clear.
      block.records.back().blocks = 0;
      block.records.back().crc = 1;
    }
    for (uint64_t i = 0; i < kSlotsPerBlock; ++i) {
      if (block.records[i] != Record{}) visit(number * kSlotsPerBlock + i, block.records[i]);
    }
  }
}

void Files::transfer(Direction direction, std::span<Segment> segments) {
  std::ranges::sort(segments, {}, &Segment::start);
  while (!segments.empty()) {
    size_t count = 1;
    while (count < std::min<size_t>(segments.size(), IOV_MAX) &&
           segments[count].start == segments[count - 1].start + segments[count - 1].blocks) {
      ++count;
    }
    const auto run = segments.first(count);
    if (const int error = transfer_run(direction, run)) {
      // One bad block must not cost its neighbours.
      for (Segment& one : run) one.error = count == 1 ? error : transfer_run(direction, {&one, 1});
    }
    segments = segments.subspan(count);
  }
}

int Files::transfer_run(Direction direction, std::span<const Segment> run) {
  const auto attempt = [&](int file) {
    std::vector<iovec> parts;
    for (const Segment& segment : run) parts.push_back({segment.memory, segment.blocks * kBlock});
    const auto move = [&] { return move_all(file, direction, parts, (1 + run[0].start) * kBlock); };
    if (file == pages_) return move();  // through the page cache, threads add speed
    const uint64_t bytes = (run.back().start + run.back().blocks - run[0].start) * kBlock;
    return (direction == Direction::kRead ? reads_ : writes_).pass(bytes, move);
  };
  if (!direct_) return attempt(pages_);
  int error = attempt(direct_pages_);
  if (error == EINVAL || error == EFAULT) {
    // Some file systems, and some kinds of pinned memory, refuse direct I/O only when it is tried.
    error = attempt(pages_);
    if (error == 0) direct_ = false;
  }
  return error;
}

int Files::write_index(uint64_t number, const IndexBlock& block) {
  return move_all(index_, Direction::kWrite, &block, kBlock, (1 + number) * kBlock);
}

int Files::sync_index() { return ::fdatasync(index_) == 0 ? 0 : errno; }

int Files::sync_pages() { return ::fdatasync(pages_) == 0 ? 0 : errno; }

int Files::truncate(const Limits& limits) {
  const int error = shorten(index_, limits.index_blocks);
  return error ? error : shorten(pages_, limits.data_blocks);
}

void Files::unlock() { ::flock(index_, LOCK_UN); }

}  // namespace kvflow::disk
