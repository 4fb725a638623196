#include "books/books.h"

#include <ranges>

#include "eviction/eviction.h"

namespace kvflow {

Books::Books(const Settings& settings)
    : layout(settings.block_tokens, settings.extra_tokens, settings.groups),
      pages(layout, settings.device, settings.host, settings.stores, settings.zeroing),
      allocator(pages, transfers, settings.write_ahead_bytes) {
  auto find = [this](const Sequence& sequence) {
    Hit hit = match(pages, sequence, sequence.known() - 1);
    hit.path.resize(std::min<size_t>(hit.path.size(), hit.tokens / layout.block_tokens));
    if (hit.partial != kNoNode) hit.path.push_back(hit.partial);
    return CachedPrefix{hit.tokens, std::move(hit.path)};
  };
  pages.policy = std::make_unique<Eviction>(pages, settings.eviction == "adaptive", find);
}

void Books::release(Sequence& sequence) {
  if (!sequence.open) return;
  if (sequence.residence == Residence::kDevice && !sequence.pinned_on_host &&
      !sequences.damaged(sequence)) {
    publisher.publish_blocks(sequence);
    publisher.publish_tail(sequence);
  }
  sequences.close(sequence);
}

void Books::finish(Ticket ticket, bool succeeded) {
  transfers.finish(ticket, succeeded);
  pages.policy->copies_ended();
  allocator.write_dirty();
}

int Books::probe(const Sequence& sequence, int limit) const {
  return match(pages, sequence, limit).tokens;
}

int Books::keep(const Sequence& sequence, uint8_t priority, bool raise_only) {
  Hit hit = match(pages, sequence, sequence.known());
  if (hit.partial != kNoNode) hit.path.push_back(hit.partial);
  hit.path.insert(hit.path.begin(), hit.encoder.begin(), hit.encoder.end());
  for (NodeId node : hit.path | std::views::reverse) {
    pages.set_priority(node, raise_only ? std::max(priority, pages.tree[node].priority) : priority);
  }
  return hit.tokens;
}

void Books::clear() {
  for (const auto& sequence : sequences.all) {
    sequence->stored.clear();
    sequence->encoder_stored.clear();
    // What has been computed so far may belong to the old weights, and so does all that follows it.
    if (sequence->residence == Residence::kNowhere && !sequence->position(layout).encoded())
      continue;
    sequence->publishing = sequence->snapshot_due = false;
    if (sequence->tip != kNoNode) --pages.tree[std::exchange(sequence->tip, kNoNode)].sequences;
    sequence->snapshots.clear();
  }
  pages.clear();
}

void Books::audit() const {
  const PrefixTree& tree = pages.tree;
  Recount expected;
  expected.fill(std::vector<Copy>(pages.id_end()));
  std::unordered_map<NodeId, uint32_t> tips;
  std::set<Token> marks;
  auto note_marks = [&](Tokens tokens) {
    for (Token token : tokens) {
      if (token < 0) marks.insert(token);
    }
  };
  Promise demand(layout.size());
  for (const auto& sequence : sequences.all) {
    bool resident = sequence->residence == Residence::kDevice;
    ++tips[sequence->tip];
    note_marks(sequence->tokens);
    for (int group = 0; group < layout.size(); ++group) {
      const Holding& holding = sequence->holdings[group];
      const LayerKind& kind = layout.kind(group);
      const Position at = sequence->position(layout);
      const bool grows = layout.groups[group].paged();
      int count = 0;
      for (int block = 0; block < std::ssize(holding.pages); ++block) {
        PageId id = holding.pages[block];
        check((id == kNoPage) == kind.stale(at).contains(block),
              "a request's pages are not its live blocks");
        if (id == kNoPage) continue;
        ++count;
        Copy& recounted = expected[kDevice][static_cast<size_t>(id)];
        expected[kHost][static_cast<size_t>(id)].users += sequence->pinned_on_host;
        check(resident || pages[id].on_host(), "a suspended request's page is not on the host");
        if (!resident) continue;
        demand[group] -= recounted.users++ && layout.groups[group].charged_once();
        check(holding.slots[block] == pages[id].slot, "a page table is out of date");
        bool writable = block >= kind.first_written(at);
        check(
            !writable || sequence->read_only || (pages[id].node == kNoNode && pages[id].users == 1),
            "a page that will be written is shared");
      }
      check(!grows || std::ssize(holding.pages) == sequence->blocks,
            "a table's length is miscounted");
      check(count == holding.count, "a request's pages are miscounted");
      check(holding.charged == (resident ? std::max<int64_t>(holding.promised, count) : 0),
            "a request is charged wrongly");
      check(
          !resident || !grows || std::ssize(holding.pages) >= layout.blocks_for(sequence->reserved),
          "a reserved token has no page");
      demand[group] += holding.charged;
    }
  }
  check(demand == pages.ledger.demand, "the ledger differs from the requests' promises");
  transfers.recount(expected);
  pages.audit(expected);

  std::vector<NodeId> nodes = tree.nodes();
  for (uint32_t index = 1; NodeId{index} < tree.id_end(); ++index) {
    const NodeId id{index};
    if (tree[id].root != kNoNode && tree.cleared(id)) nodes.push_back(id);
  }
  for (NodeId id : nodes) {
    const Node& node = tree[id];
    note_marks(tree.tokens(id));
    check(node.sequences == (tips.contains(id) ? tips.at(id) : 0),
          "a node's references are miscounted");
    check(id == node.root || tree.find(node.parent, tree.tokens(id)) == id,
          "a node cannot be found from its parent");
    for (PageId page : tree.pages(id)) {
      check(page == kNoPage || (pages[page].live && pages[page].node == id),
            "a node names a page that is not its own");
    }
    check(node.children() || node.sequences || pages.complete(id) || tree.cleared(id),
          "a leaf is kept that no hit could use");
  }
  check(nodes.size() == tree.size(), "a node has leaked");
  check(marks.size() == tree.marks.size(), "a media mark has leaked");
}

}  // namespace kvflow
