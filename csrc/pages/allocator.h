// Finding room for a page: evicting, writing down to the host, and changing a tier's size.
#pragma once

#include <optional>

#include "pages/transfers.h"

namespace kvflow {

// So many pages of one group.
struct Wanted {
  int group, pages;
};

class Allocator {
 public:
  Allocator(PageDirectory& pages, Transfers& transfers, int64_t write_ahead_bytes)
      : pages_(pages),
        transfers_(transfers),
        write_ahead_bytes_(write_ahead_bytes),
        claimed_cursor_(pages.layout.size()) {}

  // Pinned private pages, in the order of `wanted`; or false, and none, until transfers end. The
  // caller overwrites or zeroes those that are foreign.
  bool allocate(std::span<const Wanted> wanted, std::vector<PageId>& fresh, bool promised = true);
  // The same, for kernels to use at once: foreign slots are zeroed first, for the next attempt.
  bool allocate_readable(std::span<const Wanted> wanted, std::vector<PageId>& fresh);
  bool write_to_host(PageId id);
  bool host_could_hold(std::span<const int64_t> pages) const;
  // Pages that find no host slot go unwritten; if `patient`, only once no host copy is running.
  void write_dirty(bool patient = true);
  // Starts what the next allocations would otherwise wait for.
  void work_ahead();
  void set_limit(Tier tier, int slabs);
  // Sends the pages past the limit on their way. Returns whether all have gone, or nothing if it
  // has stopped after about `most` and is to be called again.
  std::optional<bool> vacate_end(Tier tier, int most);

 private:
  // `wanted_bytes` is all that the caller still needs.
  Taken find_slot(int group, int64_t wanted_bytes, bool promised);
  bool make_room(int group, int64_t wanted_bytes, int64_t& foreign_bytes);
  bool make_room_in_claimed(int group, int64_t wanted_bytes);
  bool empty_slab(int slab);
  void write_ahead(int partition);
  void give_back_unused(PageId id);
  void zero_ahead();
  void zero_spares_after(int group, Slot slot);
  bool demote_some(int most);

  PageDirectory& pages_;
  Transfers& transfers_;
  const int64_t write_ahead_bytes_;
  std::vector<int> claimed_cursor_;
  // By tier: the slabs from `end` on are empty, and `vacate_end` has come down to `slab`.
  struct {
    int end = 0, slab = 0;
  } vacating_[kTiers];
  bool any_foreign_ = false;  // In the latest allocation.
};

}  // namespace kvflow
