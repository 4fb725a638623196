#include "disk/space.h"

#include <algorithm>

namespace kvflow::disk {

void Space::set_limit(uint64_t limit) {
  limit_ = limit;
  available_ = 0;
  by_length_.clear();
  for (auto [start, length] : by_start_) offer({start, length});
}

Run Space::take(uint64_t length) {
  auto fit = by_length_.lower_bound({length, 0});
  if (fit == by_length_.end()) --fit;
  const Run run{fit->second, std::min(fit->first, length)};
  claim(run);
  return run;
}

void Space::claim(Run run) {
  const Run around = remove(std::prev(by_start_.upper_bound(run.start)));
  add({around.start, run.start - around.start});
  add({run.end(), around.end() - run.end()});
  used_ += run.length;
}

void Space::give_back(Run run) {
  used_ -= run.length;
  if (auto after = by_start_.find(run.end()); after != by_start_.end()) {
    run.length += remove(after).length;
  }
  if (auto before = by_start_.lower_bound(run.start); before != by_start_.begin()) {
    --before;
    if (before->first + before->second == run.start) {
      const Run joined = remove(before);
      run = {joined.start, joined.length + run.length};
    }
  }
  add(run);
}

uint64_t Space::below_limit(Run run) const {
  return std::min(run.end(), limit_) - std::min(run.start, limit_);
}

void Space::offer(Run run) {
  if (const uint64_t length = below_limit(run)) {
    by_length_.emplace(length, run.start);
    available_ += length;
  }
}

void Space::add(Run run) {
  if (run.length == 0) return;
  by_start_.emplace(run.start, run.length);
  offer(run);
}

Run Space::remove(Runs::iterator position) {
  const Run run{position->first, position->second};
  by_start_.erase(position);
  by_length_.erase({below_limit(run), run.start});
  available_ -= below_limit(run);
  return run;
}

}  // namespace kvflow::disk
