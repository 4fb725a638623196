// Recounts the directory, and compares that with what it has kept.
#include <set>

#include "pages/directory.h"

namespace kvflow {

void PageDirectory::audit(const Recount& expected) const {
  std::vector<int64_t> slots[kTiers], in_use[kTiers];
  for (Tier tier : {kDevice, kHost})
    slots[tier] = in_use[tier] = std::vector<int64_t>(layout.size());
  std::vector<std::set<int>> claimed(layout.size());
  int64_t leaving_bytes = 0;
  size_t live = 0;
  for (uint32_t index = 1; index < ids_.end(); ++index) {
    PageId id{index};
    const Page& page = records_[id];
    bool held = false;
    for (Tier tier : {kDevice, kHost}) {
      const Copy copy = in(id, tier);
      check(copy.users == expected[tier][index].users,
            "a page's users differ from the requests that have it");
      check(copy.busy == expected[tier][index].busy, "a page's copies differ from those running");
      held |= copy.users || copy.busy;
    }
    check(page.hosted == in(id, kHost).exists() && page.held_on_host == (in(id, kHost).users > 0),
          "a page misdescribes its host copy");
    check(page.live || !held, "a page was freed while held");
    if (!page.live) continue;
    ++live;
    check(page.node != kNoNode || held, "a page has leaked: nothing refers to it");
    check(page.on_device() || page.hosted, "a page has no copy");
    check(!page.users || page.on_device(), "a page in use is not on the device");
    check(page.node == kNoNode || (tree.page(page.node, page.group) == id && !page.lost),
          "a published page is lost, or is not its node's");
    Stage due = device_stage(page), stage = page.stage[kDevice];
    // One that waited for the stores when it was cleared waits for the sweep.
    check(stage == due || (stage == Stage::kClean && page.leaving && !page.in_use()) ||
              (stage == Stage::kWaiting && page.node != kNoNode && tree.cleared(page.node)),
          "a page is in the wrong queue");
    if (stage > Stage::kRanked) leaving_bytes += bytes(id);
    for (Tier tier : {kDevice, kHost}) {
      const Copy copy = in(id, tier);
      if (!copy.exists()) continue;
      const Pool& pool = pools[tier];
      int slab = pool.slab_of(page.group, copy.slot);
      check(slab >= pool.first() && (pool.uniform() || pool.group_of(slab) == page.group),
            "a page lies in another group's slab");
      check(pool.owners(slab)[copy.slot % pool.per_slab(page.group)] == id,
            "two pages have one slot");
      ++slots[tier][page.group];
      in_use[tier][page.group] += copy.in_use();
      if (tier == kDevice && page.users && slab < pool.bound()) claimed[page.group].insert(slab);
    }
  }
  check(live == ids_.live(), "a page's record has leaked");
  for (const Leaving& part : leaving_) leaving_bytes -= part.clean_bytes + part.unready_bytes;
  check(!leaving_bytes, "the bytes leaving the device are miscounted");
  for (Tier tier : {kDevice, kHost}) {
    pools[tier].audit();
    for (int group = 0; group < layout.size(); ++group) {
      check(in_use[tier][group] == counters[tier][group].in_use, "the pages in use are miscounted");
      check(slots[tier][group] == pools[tier].used(group), "a slot has leaked");
    }
  }
  for (int group = 0; group < layout.size(); ++group) {
    check(std::ssize(claimed[group]) == pools[kDevice].claimed(group),
          "claimed slabs are miscounted");
  }
  check(ledger.slack() + pools[kDevice].bound() - ledger.limit >= 0,
        "more is promised than the device has");
}

}  // namespace kvflow
