#include "eviction/eviction.h"

namespace kvflow {

void Eviction::opened(Sequence& sequence) {
  sequence.notes = std::make_unique<Notes>();
  expectations_.opened(sequence);
}

void Eviction::arrived(Sequence& sequence) {
  expectations_.arrived(sequence);
  if (sequence.dummy) return;
  if (sequence.publishing) resume_points_.arrived(sequence);
  if (ranking.adaptive) ranking.adaptive->arrived(sequence);
}

void Eviction::cached(const Sequence& sequence, PageId id, int block) {
  if (has_disk()) ranking.adaptive->disk.of_page[id] = block_lag(sequence, block);
  if (TenantId tenant = Notes::of(sequence).tenant) ranking.quotas.charge(id, tenant);
}

void Eviction::published(const Sequence& sequence, BlockRange blocks) {
  if (!has_disk() && !(ranking.quotas.active() && Notes::of(sequence).tenant)) return;
  for (int group : pages_.layout.block_groups) {
    for (int block = blocks.begin; block < blocks.end; ++block)
      cached(sequence, sequence.holdings[group].pages[block], block);
  }
}

void Eviction::snapshot_taken(const Sequence& sequence, PageId id) {
  cached(sequence, id, sequence.published - 1);
  resume_points_.snapshot_taken(sequence, id);
}

void Eviction::leaving(Sequence& sequence) {
  expectations_.stop_waiting(sequence);
  if (sequence.dummy) return;
  // Its last block and its state are cached only now, and an encoder's output apart from the
  // blocks.
  const Layout& layout = pages_.layout;
  for (int group = 0; group < layout.size() && sequence.committed > sequence.shared; ++group) {
    std::span held(sequence.holdings[group].pages);
    const bool encoded = layout.groups[group].encoded();
    if (!encoded && !held.empty())
      held = layout.groups[group].state() ? held.first(1) : held.last(1);
    for (PageId id : held) cached(sequence, id, encoded ? 0 : sequence.published - 1);
  }
  const std::vector<PageId> points = resume_points_.leaving(sequence);
  if (ranking.adaptive) ranking.adaptive->leaving(sequence, points);
  if (!sequence.open && Notes::of(sequence).returns_within == 0) resume_points_.ended(sequence);
  for (PageId id : points) pages_.touch(id);
  expectations_.leaving(sequence, points);
}

void Eviction::set_disk_bytes(int64_t bytes) {
  if (ranking.adaptive) ranking.adaptive->disk.bytes = bytes;
}

}  // namespace kvflow
