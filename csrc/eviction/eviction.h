// Hands what the books report to the parts that decide the order of eviction.
#pragma once

#include "eviction/expectations.h"
#include "eviction/resume_points.h"

namespace kvflow {

class Eviction final : public EvictionPolicy {
 public:
  Eviction(PageDirectory& pages, bool adaptive, FindPrefix find)
      : ranking(pages, adaptive), pages_(pages), expectations_(pages, ranking, std::move(find)) {}

  void insert(PageId id, Tier tier) override { ranking.insert(id, tier); }
  void erase(PageId id, Tier tier) override { ranking.erase(id, tier); }
  void insert(std::span<const PageId> ids, Tier tier) override { ranking.insert(ids, tier); }
  void erase(std::span<const PageId> ids, Tier tier) override { ranking.erase(ids, tier); }
  bool follows_links(Tier tier) const override { return !ranking.quotas.exceeded(tier); }
  PageId victim(Tier tier) override {
    expectations_.before_eviction();
    return ranking.victim(tier);
  }
  bool is_spare(PageId id) const override { return ranking.marks.get(id).spare; }

  void allocated(std::span<const PageId> ids) override { ranking.allocated(ids); }
  void opened(Sequence& sequence) override;
  void arrived(Sequence& sequence) override;
  void published(const Sequence& sequence, BlockRange blocks) override;
  void snapshot_taken(const Sequence& sequence, PageId id) override;
  void went_stale(const Sequence& sequence, int group, BlockRange blocks) override {
    resume_points_.went_stale(sequence, group, blocks);
  }
  void leaving(Sequence& sequence) override;
  void closed(const Sequence& sequence) override {
    expectations_.stop_waiting(sequence);
    ranking.quotas.enforce();
  }
  void copies_ended() override { ranking.quotas.enforce_on_host(); }

  void set_disk_bytes(int64_t bytes) override;
  float block_lag(const Sequence& sequence, int block) const override {
    return DiskLags::of_block(sequence, block);
  }
  float page_lag(PageId id) override {
    return ranking.adaptive ? ranking.adaptive->disk.of_page.get(id) : 0;
  }

  Ranking ranking;

 private:
  bool has_disk() const { return ranking.adaptive && ranking.adaptive->disk.bytes; }
  void cached(const Sequence& sequence, PageId id, int block);

  PageDirectory& pages_;
  ResumePoints resume_points_{pages_.layout, pages_, ranking};
  Expectations expectations_;
};

}  // namespace kvflow
