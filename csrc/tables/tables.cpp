#include "tables/tables.h"

#include <utility>

namespace kvflow {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kMergedGap = 1024;  // Sending this many unchanged bytes costs less than a range.

int64_t item_bytes(KernelTables::Field field) { return field <= KernelTables::kPositions ? 8 : 4; }

}  // namespace

KernelTables::KernelTables(int group, std::shared_ptr<const LayerKind> kind, int block_tokens,
                           bool packed, Size limit)
    : group_(group),
      kind_(std::move(kind)),
      block_tokens_(block_tokens),
      packed_(packed),
      limit_(limit),
      seen_(limit.rows) {
  const int64_t items[] = {limit.tokens,   limit.tokens, limit.rows + 1,           limit.rows,
                           limit.rows + 1, limit.rows,   limit.rows * limit.blocks};
  offsets_[0] = 0;
  for (int field = 0; field < kEnd; ++field) {
    offsets_[field + 1] =
        offsets_[field] +
        ceil_div(items[field] * item_bytes(Field(field)), kAlignment) * kAlignment;
  }
}

KernelTables::Size KernelTables::measure(Rows rows, int group) {
  Size size{std::ssize(rows), 0, 0};
  for (const Sequence* sequence : rows) {
    const Holding& holding = sequence->holdings.at(group);
    size.tokens += sequence->step;
    size.blocks = std::max<int64_t>(size.blocks, holding.slots.size());
    // An update follows, which would wait for these, one row at a time.
    __builtin_prefetch(&holding.changes);
    __builtin_prefetch(&sequence->serial);
    if (!holding.slots.empty()) __builtin_prefetch(&holding.slots.back());
  }
  return size;
}

void KernelTables::note(Field field, int64_t begin, int64_t end) {
  if (begin >= end) return;
  int64_t from = offsets_[field] + begin * item_bytes(field),
          to = offsets_[field] + end * item_bytes(field);
  if (!changed_.empty()) {
    auto& [start, size] = changed_.back();
    if (start <= from && from <= start + size + kMergedGap) {
      size = std::max(size, to - start);
      return;
    }
  }
  changed_.push_back({from, to - from});
}

void KernelTables::update_pages(const Sequence* sequence, Seen& seen, int64_t start, int size,
                                int32_t* pages, bool stand_ins) {
  Seen now{0, 0, start, size};
  if (sequence) {
    const Holding& holding = sequence->holdings[group_];
    now.serial = sequence->serial, now.changes = holding.changes;
    if (stand_ins) now.stand_in = holding.stand_in();
    auto copy = [&](int begin, int end) {
      end = std::min(end, size);
      if (begin >= end) return;
      std::replace_copy(&holding.slots[begin], holding.slots.data() + end, pages + start + begin, 0,
                        now.stand_in);
      note(kPages, start + begin, start + end);
    };
    if (seen.serial == now.serial && seen.start == start && seen.stand_in == now.stand_in &&
        now.changes - seen.changes <= Holding::kRemembered) {
      for (uint64_t change = seen.changes; change < now.changes; ++change) {
        auto [begin, end] = holding.changed[change % Holding::kRemembered];
        copy(begin, std::min(end, seen.size));
      }
      copy(seen.size, size);
    } else {
      copy(0, size);
    }
  }
  if (!packed_ && seen.size > size) {
    std::fill(pages + start + size, pages + start + seen.size, 0);
    note(kPages, start + size, start + seen.size);
  }
  seen = now;
}

std::vector<std::array<int64_t, 2>> KernelTables::update(Rows rows, uint8_t* buffer,
                                                         bool stand_ins) {
  Size size = measure(rows, group_);
  if (size.rows > limit_.rows || size.tokens > limit_.tokens || size.blocks > limit_.blocks) {
    throw InvalidArgument("the batch has outgrown its tables");
  }
  auto wide = [&](Field field) { return reinterpret_cast<int64_t*>(buffer + offsets_[field]); };
  auto narrow = [&](Field field) { return reinterpret_cast<int32_t*>(buffer + offsets_[field]); };
  int64_t *slots = wide(kWriteSlots), *positions = wide(kPositions);
  int64_t previous_tokens = std::exchange(tokens_written_, size.tokens);
  int64_t touched = std::max(previous_tokens, size.tokens);
  note(kWriteSlots, 0, touched);
  note(kPositions, 0, touched);
  note(kQueryStarts, 0, (offsets_[kPages] - offsets_[kQueryStarts]) / 4);
  int token = 0, entries = 0;
  for (int64_t row = 0; row < limit_.rows; ++row) {
    const Sequence* sequence = row < size.rows ? rows[row] : nullptr;
    int length = 0, blocks = 0, table_size = 0;
    if (sequence) {
      const std::vector<Slot>& table = sequence->holdings[group_].slots;
      const Position end{sequence->committed + sequence->step, block_tokens_, sequence->encoder};
      length = kind_->length(end);
      blocks = kind_->table_length(end);
      table_size = packed_ ? blocks : table.size();
      kind_->write_slots(table.data(), {sequence->committed, block_tokens_},
                         {slots + token, size_t(sequence->step)});
      for (int position = sequence->committed; position < end.tokens;)
        positions[token++] = position++;
    }
    update_pages(sequence, seen_[row], packed_ ? entries : row * limit_.blocks, table_size,
                 narrow(kPages), stand_ins);
    narrow(kLengths)[row] = length;
    narrow(kLastPageLengths)[row] = length ? (length - 1) % block_tokens_ + 1 : 0;
    narrow(kQueryStarts)[row + 1] = token;
    narrow(kIndptr)[row + 1] = entries += blocks;
  }
  std::fill(slots + token, slots + touched, 0);
  std::fill(positions + token, positions + touched, 0);
  return std::exchange(changed_, {});
}

}  // namespace kvflow
