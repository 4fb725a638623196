#include "disk/catalog.h"

#include <algorithm>
#include <chrono>

namespace kvflow::disk {
namespace {

constexpr int kRankTimeShift = 20;  // above these bits, a rank is Unix time in milliseconds

// To keep a page in one piece, this many more may be evicted, up to this share of the space.
constexpr int kEvictionsAgainstSplitting = 64;
constexpr uint64_t kSlackDivisor = 64;

// Claims runs given in ascending order, one call for each stretch without a gap.
class Claimer {
 public:
  explicit Claimer(Space& space) : space_(space) {}
  ~Claimer() { flush(); }

  void claim(Run run) {
    if (run.start != stretch_.end()) {
      flush();
      stretch_ = {run.start, 0};
    }
    stretch_.length += run.length;
  }

 private:
  void flush() {
    if (stretch_.length > 0) space_.claim(stretch_);
  }

  Space& space_;
  Run stretch_{0, 0};
};

}  // namespace

uint64_t rank_of_now() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return (static_cast<uint64_t>(now / std::chrono::milliseconds(1) + 1) << kRankTimeShift) - 1;
}

size_t Catalog::KeyHash::operator()(const Key& key) const noexcept {
  uint64_t hash = 0;
  for (uint64_t word : std::bit_cast<std::array<uint64_t, 4>>(key)) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 29;
  }
  return hash;
}

void Catalog::expect(uint64_t pages) {
  for (Shard& shard : shards_) shard.reserve(pages / kShards * 5 / 4);
}

void Catalog::restore(uint64_t slot, const Record& record, uint64_t data_blocks,
                      uint64_t highest_rank) {
  const bool plausible = record.intact() && record.page_size <= kLargestPage &&
                         record.serial < (uint64_t{1} << 63) && record.start < data_blocks &&
                         record.blocks <= data_blocks - record.start;
  if (!plausible) return mark_dirty(slot / kSlotsPerBlock);
  next_serial_ = std::max(next_serial_, record.serial + 1);

  Page& page = insert(record.key);
  if (page.fragments.empty() || page.serial < record.serial) {
    mark_dirty(page);
    for (const Fragment& fragment : page.fragments) slots_[fragment.slot] = {};
    page = {.key = record.key,
            .owner = record.owner,
            .rank = std::min(record.rank, highest_rank),
            .serial = record.serial,
            .size = record.page_size,
            .crc = record.page_crc,
            .fragments = {}};
  } else if (page.serial > record.serial) {
    return mark_dirty(slot / kSlotsPerBlock);
  }
  page.fragments.push_back({record.start, record.blocks, static_cast<uint32_t>(slot)});
  slots_.resize(slot + 1);
  slots_[slot] = {&page, 0, record.blocks_before};
}

// Puts a restored page's fragments in order, and says whether they make up the page.
bool Catalog::assemble(Page& page) {
  std::ranges::sort(page.fragments, {}, [&](auto& one) { return slots_[one.slot].blocks_before; });
  uint64_t blocks = 0;
  for (const Fragment& fragment : page.fragments) {
    if (slots_[fragment.slot].blocks_before != blocks) return false;
    blocks += fragment.blocks;
  }
  fill_slots(page);
  return blocks == blocks_for(page.size);
}

void Catalog::finish_restoring() {
  std::vector<Page*> pages;
  std::vector<std::pair<Run, Page*>> runs;
  pages.reserve(slots_.size());
  runs.reserve(slots_.size());
  for (uint32_t slot = 0; slot < slots_.size(); ++slot) {
    Page* page = slots_[slot].page;
    if (!page || page->complete) continue;
    page->complete = true;
    page->discarded = !assemble(*page);
    pages.push_back(page);
    if (page->discarded) continue;
    for (const Fragment& one : page->fragments) runs.push_back({{one.start, one.blocks}, page});
  }

  // Where two pages claim a block, the later one wrote it.
  std::ranges::sort(runs, {}, [](auto& run) { return run.first.start; });
  const std::pair<Run, Page*>* last = nullptr;
  for (const auto& run : runs) {
    if (last && run.first.start < last->first.end()) {
      (last->second->serial < run.second->serial ? last->second : run.second)->discarded = true;
    }
    if (!run.second->discarded) last = &run;
  }
  Claimer blocks(blocks_), slots(free_slots_);
  for (auto [run, page] : runs) {
    if (!page->discarded) blocks.claim(run);
  }

  std::vector<Place> order;
  order.reserve(pages.size());
  for (Page* page : pages) {
    if (page->discarded) {
      mark_dirty(*page);
      for (const Fragment& fragment : page->fragments) slots_[fragment.slot] = {};
      erase(page->key);
    } else {
      order.push_back(place_of(*page));
    }
  }
  for (uint64_t slot = 0; slot < slots_.size(); ++slot) {
    if (slots_[slot].page) slots.claim({slot, 1});
  }
  std::ranges::sort(order);
  eviction_order_.insert(order.begin(), order.end());
  pages_ = order.size();
}

Page& Catalog::insert(const Key& key) {
  const auto [place, is_new] = shard_of(key).try_emplace(key);
  if (uint8_t& tally = tally_of(key); is_new && tally < UINT8_MAX) ++tally;
  return place->second;
}

void Catalog::erase(Key key) {
  shard_of(key).erase(key);
  if (uint8_t& tally = tally_of(key); tally < UINT8_MAX) --tally;
}

Page* Catalog::find(const Key& key) {
  if (!tally_of(key)) return nullptr;
  Shard& shard = shard_of(key);
  const auto found = shard.find(key);
  return found == shard.end() ? nullptr : &found->second;
}

std::vector<Page*> Catalog::shard(size_t number) {
  std::vector<Page*> pages;
  for (auto& [key, page] : shards_[number]) pages.push_back(&page);
  return pages;
}

Fragments Catalog::allocate(uint64_t size, uint64_t rank) {
  uint64_t wanted = blocks_for(size);
  if (size == 0 || size > kLargestPage || wanted + pinned_blocks_ > limits_.data_blocks) return {};
  const auto slots_wanted = [&] {
    return blocks_.longest() >= wanted ? 1 : std::min(wanted, blocks_.runs());
  };
  const auto make_room = [&] {
    while (blocks_.available() < wanted || free_slots_.available() < slots_wanted()) {
      if (!evict_lowest(rank)) return false;
    }
    return true;
  };
  if (!make_room()) return {};
  const uint64_t ample = wanted + limits_.data_blocks / kSlackDivisor;
  for (int i = 0; i < kEvictionsAgainstSplitting; ++i) {
    if (blocks_.longest() >= wanted || blocks_.available() >= ample || !evict_lowest(rank)) break;
  }
  if (!make_room()) return {};

  Fragments fragments;
  while (wanted > 0) {
    const Run run = blocks_.take(wanted);
    const auto slot = static_cast<uint32_t>(free_slots_.take(1).start);
    if (slot >= slots_.size()) slots_.resize(slot + 1);
    fragments.push_back({run.start, static_cast<uint32_t>(run.length), slot});
    wanted -= run.length;
  }
  return fragments;
}

void Catalog::release(const Fragments& fragments) {
  for (const Fragment& fragment : fragments) {
    blocks_.give_back({fragment.start, fragment.blocks});
    free_slots_.give_back({fragment.slot, 1});
    slots_[fragment.slot] = {};
  }
}

Page& Catalog::add(Page page) {
  page.serial = next_serial_++;
  if (page.pinned) pinned_blocks_ += blocks_for(page.size);
  Page& place = insert(page.key);
  return place = std::move(page);
}

void Catalog::complete(Page& page, uint32_t crc) {
  page.crc = crc;
  page.complete = true;
  ++pages_;
  fill_slots(page);
  if (page.pinned) return;
  eviction_order_.insert(place_of(page));
  mark_dirty(page);
}

void Catalog::move(Page& page, Fragments fragments) {
  Page moved = page;
  moved.fragments = std::move(fragments);
  const uint32_t crc = page.crc;
  remove(page);
  complete(add(std::move(moved)), crc);
}

void Catalog::pin(Page& page) {
  if (page.pinned) return;
  if (page.complete) {
    eviction_order_.erase(place_of(page));
    mark_dirty(page);
  }
  page.pinned = true;
  pinned_blocks_ += blocks_for(page.size);
}

void Catalog::raise(Page& page, uint64_t rank) {
  if (rank <= page.rank) return;
  if (page.evictable()) {
    auto node = eviction_order_.extract(place_of(page));
    node.value().rank = rank;
    eviction_order_.insert(std::move(node));
    mark_dirty(page);
  }
  page.rank = rank;
}

void Catalog::remove(Page& page) {
  if (page.evictable()) {
    eviction_order_.erase(place_of(page));
    mark_dirty(page);
  }
  if (page.pinned) pinned_blocks_ -= blocks_for(page.size);
  pages_ -= page.complete;
  release(page.fragments);
  erase(page.key);
}

void Catalog::evict(Page& page) {
  ++evictions_;
  const uint64_t now = rank_of_now();
  eviction_age_seconds_ += ((now - std::min(page.rank, now)) >> kRankTimeShift) / 1000.0;
  remove(page);
}

bool Catalog::evict_lowest(uint64_t up_to_rank) {
  if (eviction_order_.empty() || eviction_order_.begin()->rank > up_to_rank) return false;
  evict(*eviction_order_.begin()->page);
  return true;
}

void Catalog::set_limits(const Limits& limits) {
  limits_ = limits;
  blocks_.set_limit(limits.data_blocks);
  free_slots_.set_limit(limits.slots());
}

bool Catalog::within_limits(const Page& page) const {
  return std::ranges::all_of(page.fragments, [&](const Fragment& one) {
    return one.start + one.blocks <= limits_.data_blocks && one.slot < limits_.slots();
  });
}

bool Catalog::overfull() const {
  return blocks_.used() > limits_.data_blocks || free_slots_.used() > limits_.slots();
}

IndexBlock Catalog::index_block(uint64_t number) const {
  IndexBlock block{};
  const uint64_t first = number * kSlotsPerBlock;
  for (uint64_t i = 0; i < kSlotsPerBlock && first + i < slots_.size(); ++i) {
    const auto [page, position, blocks_before] = slots_[first + i];
    if (!page || page->pinned) continue;
    const Fragment& fragment = page->fragments[position];
    Record& record = block.records[i];
    record = {page->key,      page->owner,     page->rank,    page->serial, page->size,
              fragment.start, fragment.blocks, blocks_before, page->crc,    0};
    record.crc = record.expected_crc();
  }
  return block;
}

void Catalog::fill_slots(Page& page) {
  uint32_t position = 0, blocks_before = 0;
  for (const Fragment& fragment : page.fragments) {
    slots_[fragment.slot] = {&page, position++, blocks_before};
    blocks_before += fragment.blocks;
  }
}

void Catalog::mark_dirty(const Page& page) {
  for (const Fragment& fragment : page.fragments) mark_dirty(fragment.slot / kSlotsPerBlock);
}

}  // namespace kvflow::disk
