// One group's kernel tables for a batch, laid out in one buffer and kept up to date in place.
#pragma once

#include "pages/sequence.h"

namespace kvflow {

class KernelTables {
 public:
  enum Field {
    kWriteSlots,
    kPositions,
    kQueryStarts,
    kLengths,
    kIndptr,
    kLastPageLengths,
    kPages,
    kEnd
  };
  struct Size {
    int64_t rows, tokens, blocks;
  };

  // With `packed`, rows' pages follow one another; otherwise each row has `limit.blocks` entries.
  KernelTables(int group, std::shared_ptr<const LayerKind> kind, int block_tokens, bool packed,
               Size limit);

  static Size measure(Rows rows, int group);
  int64_t offset(Field field) const { return offsets_[field]; }
  // Rows and tokens past the batch's point at the null page. Returns the offset and size of each
  // range of `buffer` that changed, in bytes. With `stand_ins`, no stale block does.
  std::vector<std::array<int64_t, 2>> update(Rows rows, uint8_t* buffer, bool stand_ins);

 private:
  // What a row's pages in the buffer were copied from.
  struct Seen {
    uint64_t serial = 0, changes = 0;
    int64_t start = 0;
    int size = 0;
    Slot stand_in = 0;
  };

  void update_pages(const Sequence* sequence, Seen& seen, int64_t start, int size, int32_t* pages,
                    bool stand_ins);
  void note(Field field, int64_t begin, int64_t end);

  int group_;
  std::shared_ptr<const LayerKind> kind_;
  int block_tokens_;
  bool packed_;
  Size limit_;
  int64_t offsets_[kEnd + 1];
  int64_t tokens_written_ = 0;
  std::vector<Seen> seen_;
  std::vector<std::array<int64_t, 2>> changed_;
};

}  // namespace kvflow
