// One request's tokens and pages.
#pragma once

#include <bit>
#include <ranges>
#include <string>

#include "kinds/layout.h"

namespace kvflow {

// A request's pages in one group: one for each entry of its kind's table.
struct Holding {
  std::vector<PageId> pages;
  std::vector<Slot> slots;  // The page table, while the request is on the device.
  int count = 0;            // Pages that are not null.
  int stale_end = 0;        // Stale blocks before this one have been let go.
  int64_t promised = 0;
  int64_t charged = 0;  // In the ledger: the larger of `promised` and `count`.

  // The latest changes other than appends, so that kernel tables copy only those.
  static constexpr uint64_t kRemembered = 8;
  uint64_t changes = 0;
  std::array<BlockRange, kRemembered> changed{};

  void note_change(int begin, int end) { changed[changes++ % kRemembered] = {begin, end}; }

  // With some to spare, so that a decode step seldom copies the tables.
  void make_room(size_t entries) {
    pages.reserve(entries + entries / 2 + 16);
    slots.reserve(pages.capacity());
  }

  // A slot of its own for stale entries to name, or 0. The roundest live block changes least often.
  Slot stand_in() const {
    if (!count || count == std::ssize(slots)) return 0;
    if (slots[0]) return slots[0];
    unsigned last = slots.size() - 1;
    return slots[last & -std::bit_floor(last ^ (stale_end - 1))];
  }
};

enum class Residence {
  kNowhere,  // New, written out to a store, or released: it holds no page.
  kDevice,
  kHost,
};

// What the eviction policy remembers of one request.
struct PolicyNotes {
  virtual ~PolicyNotes() = default;
};

// What every decode step reads comes first, in one cache line: a large batch is bound by them.
struct alignas(64) Sequence {
  TokenList tokens;  // The prompt, and every later token whose id is known.
  int committed = 0;
  int reserved = 0;  // Where the furthest reservation ends.
  int step = 0;      // The tokens of the latest reservation.
  // From before these positions, reserving or committing one token only moves the position.
  // Placing it resets both, and every step that is not plain finds them again.
  int plain_reserves_end = 0, plain_commits_end = 0;
  std::vector<Ticket> waits;
  int prompt_length;
  int max_committed, max_reserved;
  int blocks = 0;        // The length of each table that grows.
  int published = 0;     // The depth of `tip`.
  int next_stale = 0;    // No block goes stale before it has committed this many tokens.
  NodeId tip{};          // The last block published, or the root.
  Ticket fence{};        // Its latest forward pass.
  bool running = false;  // In prefill or decode, with no transition under way.
  bool dummy = false;    // A warm-up request: it has positions and no tokens.
  bool publishing = true;
  bool read_only = false;   // It never reserves, so it shares even a last block or a state.
  bool filled = true;       // False from a blank admission until its pages are vouched for.
  bool state_exact = true;  // The recurrent state is that of exactly the committed tokens.
  bool snapshot_due = false;
  std::vector<Holding> holdings;

  uint64_t serial;
  size_t index;  // In the list of open sequences.
  bool open = true;
  bool blank = false;  // It was admitted for someone else to fill its pages.
  std::string scope;
  EncoderOutput encoder;
  Residence residence = Residence::kNowhere;
  bool pinned_on_host = false;    // It is a host user of each of its pages.
  std::vector<NodeId> snapshots;  // Those that it made or used.
  uint64_t failures_seen = 0;

  std::vector<Key> keys;        // The chain of its blocks, as far as a store has needed it.
  std::vector<Key> page_keys;   // By block, then group: a lookup's keys serve again at release.
  std::vector<uint8_t> stored;  // By block, then group: whether a store has that page.
  std::vector<uint8_t> encoder_stored;  // The same, by block and then encoder group.
  std::vector<Entry> to_load;           // The pages that a store must fill.
  std::array<int, 3> reused{};          // Tokens from the device, the host and the stores.
  int shared = 0;                       // How far another prompt is known to run with this one.
  std::unique_ptr<PolicyNotes> notes;

  // How often any sequence has stopped running. The interpreter's lock guards it.
  static inline uint64_t stops = 0;

  void set_running(bool now) { stops += !now, running = now; }
  int known() const { return static_cast<int>(tokens.size()); }
  Position position(const Layout& layout) const { return layout.at(committed, encoder); }

  // It must have no tip.
  void set_scope(std::string changed) {
    scope = std::move(changed);
    keys.clear();
    page_keys.clear();
    stored.clear();
    encoder_stored.clear();
  }

  // Visits each page, tail first.
  void for_pages(const Layout& layout, auto&& visit) const {
    for (int group : layout.state_groups) {
      for (PageId id : holdings[group].pages) visit(id);
    }
    if (layout.block_groups.size() == 1) {
      for (PageId id : holdings[layout.block_groups[0]].pages | std::views::reverse) {
        if (id != kNoPage) visit(id);
      }
    } else {
      for (int block = blocks; block--;) {
        for (int group : layout.block_groups) {
          if (PageId id = holdings[group].pages[block]; id != kNoPage) visit(id);
        }
      }
    }
    for (int group : layout.encoder_groups) {
      for (PageId id : holdings[group].pages | std::views::reverse) visit(id);
    }
  }
};

using Rows = std::span<Sequence* const>;

}  // namespace kvflow
