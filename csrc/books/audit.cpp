// Recounts the books from scratch. Nothing on the serving path calls this.
#include "books/books.h"

namespace kvflow {

void Pages::audit(const std::vector<uint32_t>& users, const std::vector<uint32_t>& holders) const {
  std::vector<std::array<uint32_t, kTiers>> busy(ids_.end());
  for (const auto& [ticket, transfer] : transfers_) {
    Job job = transfer.job;
    for (auto [source, destination] : transfer.pages) {
      ++busy[static_cast<size_t>(source)][job == Job::kHostToDevice || job == Job::kStoreFromHost];
      if (job <= Job::kHostToDevice)
        ++busy[static_cast<size_t>(destination)][job == Job::kDeviceToHost];
    }
  }
  std::vector<int64_t> slots[kTiers], in_use[kTiers];
  for (Tier tier : {kDevice, kHost})
    slots[tier] = in_use[tier] = std::vector<int64_t>(groups.size());
  std::vector<std::set<int>> claimed(groups.size());
  int64_t leaving_bytes = 0;
  size_t live = 0;
  for (uint32_t index = 1; index < ids_.end(); ++index) {
    PageId id{index};
    const Page& page = pages_[id];
    check(page.users == users[index], "a page's users differ from the requests that have it");
    check(page.holders == holders[index], "a page's holders differ from the suspended requests");
    for (Tier tier : {kDevice, kHost}) {
      check(page.busy[tier] == busy[index][tier], "a page's copies differ from those running");
    }
    if (!page.live) {
      check(!page.users && !page.holders && !page.busy[kDevice] && !page.busy[kHost],
            "a page was freed while held");
      continue;
    }
    ++live;
    check(page.node != kNoNode || page.users || page.holders || page.busy[kDevice] ||
              page.busy[kHost],
          "a page has leaked: nothing refers to it");
    check(page.on_device() || page.slot[kHost] != kNoSlot, "a page has no copy");
    check(!page.users || page.on_device(), "a page in use is not on the device");
    check(page.node == kNoNode || (tree.page(page.node, page.group) == id && !page.lost),
          "a published page is lost, or is not its node's");
    Place expected = device_place(page), place = page.place[kDevice];
    check(place == expected || (place == Place::kClean && page.leaving && !used(page, kDevice)),
          "a page is in the wrong queue");
    if (place > Place::kRanked) leaving_bytes += bytes(id);
    for (Tier tier : {kDevice, kHost}) {
      if (page.slot[tier] == kNoSlot) continue;
      const Pool& pool = pools_[tier];
      int slab = pool.slab_of(page.group, page.slot[tier]);
      check(slab >= pool.first() && (pool.uniform() || pool.group_of(slab) == page.group),
            "a page lies in another group's slab");
      check(pool.owners(slab)[page.slot[tier] % pool.per_slab(page.group)] == id,
            "two pages have one slot");
      ++slots[tier][page.group];
      in_use[tier][page.group] += used(page, tier);
      if (tier == kDevice && page.users && slab < pool.bound()) claimed[page.group].insert(slab);
    }
  }
  check(live == ids_.live(), "a page's record has leaked");
  check(leaving_bytes == clean_bytes_ + unready_bytes_,
        "the bytes leaving the device are miscounted");
  for (Tier tier : {kDevice, kHost}) {
    pools_[tier].audit();
    check(in_use[tier] == in_use_[tier], "the pages in use are miscounted");
    for (size_t group = 0; group < groups.size(); ++group) {
      check(slots[tier][group] == pools_[tier].used(group), "a slot has leaked");
    }
  }
  for (size_t group = 0; group < groups.size(); ++group) {
    check(std::ssize(claimed[group]) == pools_[kDevice].claimed(group),
          "claimed slabs are miscounted");
  }
  check(ledger.slack() + pools_[kDevice].bound() - ledger.limit >= 0,
        "more is promised than the device has");
}

void Books::audit() const {
  const PrefixTree& tree = pages.tree;
  std::vector<uint32_t> users(pages.id_end()), holders(pages.id_end());
  std::unordered_map<NodeId, uint32_t> tips;
  std::set<Token> marks;
  auto note_marks = [&](Tokens tokens) {
    for (Token token : tokens) {
      if (token < 0) marks.insert(token);
    }
  };
  Promise demand(groups());
  for (const auto& sequence : sequences_) {
    bool resident = sequence->residence == Residence::kDevice;
    ++tips[sequence->tip];
    note_marks(sequence->tokens);
    for (int group = 0; group < groups(); ++group) {
      const Holding& holding = sequence->holdings[group];
      const Group& kind = pages.groups[group];
      int count = 0;
      for (int block = 0; block < std::ssize(holding.pages); ++block) {
        PageId id = holding.pages[block];
        check((id == kNoPage) == kind.stale(sequence->committed, block_tokens).contains(block),
              "a request's pages are not its live blocks");
        if (id == kNoPage) continue;
        ++count;
        size_t index = static_cast<size_t>(id);
        holders[index] += sequence->holds_host;
        check(resident || pages[id].on_host(), "a suspended request's page is not on the host");
        if (!resident) continue;
        demand[group] -= users[index]++ && kind.full();
        check(holding.slots[block] == pages[id].slot[kDevice], "a page table is out of date");
        bool writable = kind.recurrent || block >= sequence->committed / block_tokens;
        check(
            !writable || sequence->read_only || (pages[id].node == kNoNode && pages[id].users == 1),
            "a page that will be written is shared");
      }
      check(kind.recurrent || std::ssize(holding.pages) == sequence->blocks,
            "a table's length is miscounted");
      check(count == holding.count, "a request's pages are miscounted");
      check(holding.charged == (resident ? std::max<int64_t>(holding.promised, count) : 0),
            "a request is charged wrongly");
      check(!resident || kind.recurrent ||
                std::ssize(holding.pages) >= blocks_for(sequence->reserved),
            "a reserved token has no page");
      demand[group] += holding.charged;
    }
  }
  check(demand == pages.ledger.demand, "the ledger differs from the requests' promises");
  pages.audit(users, holders);

  size_t nodes = 0;
  for (NodeId root : tree.roots()) {
    for (NodeId id : tree.subtree(root)) {
      const Node& node = tree[id];
      ++nodes;
      note_marks(tree.tokens(id));
      check(node.sequences == (tips.contains(id) ? tips.at(id) : 0),
            "a node's references are miscounted");
      check(id == root || tree.find(node.parent, tree.tokens(id)) == id,
            "a node cannot be found from its parent");
      for (int group = 0; group < groups(); ++group) {
        PageId page = tree.page(id, group);
        check(page == kNoPage || (pages[page].live && pages[page].node == id),
              "a node names a page that is not its own");
        check(page != kNoPage || node.children || node.sequences,
              "a leaf is kept that no hit could use");
      }
    }
  }
  check(nodes == tree.size(), "a node has leaked");
  check(marks.size() == tree.marks.size(), "a media mark has leaked");
}

}  // namespace kvflow
