#include "eviction/disk_lags.h"

#include <utility>

namespace kvflow {
namespace {

// On disk, no run outlives LRU's age by more than this factor.
constexpr float kLongestOnDisk = 3;
constexpr float kArrivalsTimed = 256, kLongestPause = 16;

}  // namespace

// A run stays until it is worth less than the average one that LRU would evict.
void DiskLags::plan(const History& history, Notes& notes) {
  float pause = pages_.now - std::exchange(last_arrival_, pages_.now);
  const float requests = history.requests();
  // A quiet night is one long pause, which says nothing about the next.
  if (requests > kLongestPause && seconds_per_request_ > 0)
    pause = std::min(pause, kLongestPause * seconds_per_request_);
  seconds_per_request_ +=
      (pause - seconds_per_request_) / std::clamp(requests, 1.f, kArrivalsTimed);

  const ReturnModel& model = history.model();
  float added = 0;
  for (const Group& group : pages_.layout.groups)
    added += group.page_bytes * (group.state() ? 1 : history.mean_new_blocks() + 1);
  const float lru_age = bytes / added, longest = kLongestOnDisk * lru_age;
  // Lags set in more slowly than time passes, so that a later use never ranks lower.
  const float trust = model.confidence() * std::min((requests - lru_age) / (2 * longest), 1.f);
  if (trust <= 0) return;
  auto bin_of = [](float age) {
    const auto& edges = ReturnModel::kEdges;
    return std::min<int>(std::ranges::upper_bound(edges, age) - edges.begin(), ReturnModel::kBins) -
           1;
  };
  const float price = model.mean_worth(bin_of(lru_age));
  notes.lags.resize(notes.visit.runs.size());
  float age = 0;  // From the tail up, since a block is worth keeping for as long as any below it.
  for (size_t index = notes.visit.runs.size(); index--;) {
    int bin = bin_of(longest);
    while (bin >= 0 && model.worth(notes.visit.runs[index].traits, bin) < price) --bin;
    // An output never prolongs its prompt: where there are none, nothing is known of them.
    if (index + 2 == notes.visit.runs.size()) age = 0;
    age = std::clamp<float>(ReturnModel::kEdges[bin + 1], age, longest);
    notes.lags[index] = trust * (longest - age) * seconds_per_request_;
  }
  notes.lags.back() = std::ranges::max(notes.lags);
}

float DiskLags::of_block(const Sequence& sequence, int block) {
  if (!sequence.notes || Notes::of(sequence).lags.empty()) return 0;
  const Notes& notes = Notes::of(sequence);
  size_t index = 0;
  while (notes.visit.runs[index].end <= block) ++index;
  return notes.lags[index];
}

}  // namespace kvflow
