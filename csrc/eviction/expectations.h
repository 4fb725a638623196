// Claims the cached prefixes that are about to be hit: those of requests that wait, and those of
// conversations that said that they would return.
#pragma once

#include "eviction/ranking.h"

namespace kvflow {

// Where a sequence's first tokens are cached: a node for each block, head first.
struct CachedPrefix {
  int tokens;
  std::vector<NodeId> nodes;
};
using FindPrefix = std::function<CachedPrefix(const Sequence&)>;

class Expectations {
 public:
  Expectations(PageDirectory& pages, Ranking& ranking, FindPrefix find)
      : pages_(pages), ranking_(ranking), find_(std::move(find)) {}

  void opened(const Sequence& sequence) { unclaimed_.emplace(sequence.serial, &sequence); }
  void stop_waiting(const Sequence& sequence);
  // Most requests never wait, so claims are made only when something is about to be evicted.
  void before_eviction() {
    if (!unclaimed_.empty() || !deadlines_.empty()) settle();
  }
  // Ends the claim of the conversation that it continues.
  void arrived(const Sequence& sequence);
  // `resume_points` are pages that it no longer holds.
  void leaving(const Sequence& sequence, std::span<const PageId> resume_points);

 private:
  struct ByPrompt {
    bool operator()(const Sequence* a, const Sequence* b) const;
  };
  struct Return {
    Claim claim;
    float deadline;
    int blocks;
  };

  void settle();
  void claim_hit(const Sequence& sequence);
  void forget_return(uint64_t serial);

  PageDirectory& pages_;
  Ranking& ranking_;
  const FindPrefix find_;
  std::map<uint64_t, const Sequence*> unclaimed_;  // By serial. Their claims are due, or due anew.
  std::set<const Sequence*, ByPrompt> waiting_;
  std::map<uint64_t, Return> returns_;
  std::set<std::pair<float, uint64_t>> deadlines_;
  uint64_t returns_made_ = 0;
};

}  // namespace kvflow
