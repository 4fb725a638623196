// A model's groups of layers, and which pages a request has in each.
#pragma once

#include <memory>

#include "kinds/layer_kind.h"

namespace kvflow {

// Layers of one kind, which share their pages.
struct Group {
  int64_t page_bytes;
  std::shared_ptr<const LayerKind> kind;

  bool full() const { return kind->keeps == LayerKind::Keeps::kEveryBlock; }
  bool state() const { return kind->keeps == LayerKind::Keeps::kState; }
  bool encoded() const { return kind->keeps == LayerKind::Keeps::kEncoded; }
  bool paged() const { return !state() && !encoded(); }  // It has a page for each block.
  // Its pages stay until their requests end, so one that is shared is promised to all of them.
  bool charged_once() const { return full() || encoded(); }
};

// One place in a request's tables.
struct Entry {
  int group, index;
  int block;     // What its page is cached under.
  bool written;  // By tokens still to come.
};

// Consecutive places in one table.
struct EntryRange {
  int group, begin, end;
  int first_block, first_written;  // Of the whole table.

  Entry operator[](int index) const {
    return {group, index, first_block + index, index >= first_written};
  }
};

struct Layout {
  Layout(int block_tokens, int extra_tokens, std::vector<Group> all)
      : block_tokens(block_tokens), extra_tokens(extra_tokens), groups(std::move(all)) {
    for (int group = 0; group < size(); ++group) {
      (groups[group].encoded() ? encoder_groups : token_groups).push_back(group);
      if (groups[group].encoded()) continue;
      (groups[group].state() ? state_groups : block_groups).push_back(group);
      has_drafts |= kind(group).table_length(at(0)) > 1;
    }
  }

  int size() const { return static_cast<int>(groups.size()); }
  const LayerKind& kind(int group) const { return *groups[group].kind; }
  bool has_state() const { return !state_groups.empty(); }
  Position at(int tokens, EncoderOutput encoder = {}) const {
    return {tokens, block_tokens, encoder};
  }
  // Whether it matters only between a forward pass and its commit.
  bool draft_state(const Entry& entry) const { return entry.index && groups[entry.group].state(); }
  int blocks_for(int tokens) const { return static_cast<int>(ceil_div(tokens, block_tokens)); }

  // Visits the entries that have a page, in a request at `committed` with room for `capacity`.
  void for_live_ranges(Position committed, int capacity, auto&& visit) const {
    for (int group = 0; group < size(); ++group) {
      const BlockRange stale = kind(group).stale(committed);
      const int length = kind(group).table_length(at(capacity, committed.encoder));
      const int first = kind(group).first_block(committed);
      const int written = kind(group).first_written(committed);
      for (auto [begin, end] :
           {BlockRange{0, std::min(stale.begin, length)}, {stale.end, length}}) {
        if (begin < end) visit(EntryRange{group, begin, end, first, written});
      }
    }
  }
  void for_live_entries(Position committed, int capacity, auto&& visit) const {
    for_live_ranges(committed, capacity, [&](EntryRange range) {
      for (int index = range.begin; index < range.end; ++index) visit(range[index]);
    });
  }

  const int block_tokens, extra_tokens;
  const std::vector<Group> groups;
  std::vector<int> block_groups, state_groups, encoder_groups;
  std::vector<int> token_groups;  // All but the encoder's.
  bool has_drafts = false;
};

}  // namespace kvflow
