// The keys under which pages leave the process. docs/formats.md defines them.
#include "books/books.h"

namespace kvflow {
namespace {

Key key_in_group(const Key& block, int32_t group) { return chain(block, &group, sizeof group); }

}  // namespace

// keys[i] covers the first i blocks.
void Books::extend_keys(Sequence& sequence, int blocks) const {
  std::vector<Key>& keys = sequence.keys;
  const PrefixTree& tree = pages.tree;
  // With stores the tree has keys of its own, so what it holds is not hashed again.
  NodeId node = keys.empty() && tree.keyed() ? tree.find_root(sequence.scope) : kNoNode;
  if (keys.empty()) keys.push_back(sha256(sequence.scope.data(), sequence.scope.size()));
  while (std::ssize(keys) <= blocks) {
    Tokens block = Tokens(sequence.tokens).subspan((keys.size() - 1) * block_tokens, block_tokens);
    if (node != kNoNode) node = tree.find(node, block);
    keys.push_back(node != kNoNode ? tree.key(node) : tree.marks.extend(keys.back(), block));
  }
}

std::vector<Key> Books::block_keys(Sequence& sequence, int blocks) const {
  blocks = std::min(blocks, sequence.known() / block_tokens);
  extend_keys(sequence, blocks);
  std::vector<Key>& keys = sequence.page_keys;
  for (int block = keys.size() / groups() + 1; block <= blocks; ++block) {
    for (int group = 0; group < groups(); ++group)
      keys.push_back(key_in_group(sequence.keys[block], group));
  }
  return {keys.begin(), keys.begin() + std::max(blocks, 0) * groups()};
}

Key Books::page_key(PageId id) const {
  return key_in_group(pages.tree.key(pages[id].node), pages[id].group);
}

std::vector<PageRange> Books::pages_to_load(Sequence& sequence) const {
  std::vector<PageRange> ranges;
  for (auto [group, block] : sequence.to_load) {
    extend_keys(sequence, block + 1);
    PageId id = sequence.holdings[group].pages[pages.groups[group].recurrent ? 0 : block];
    ranges.push_back({key_in_group(sequence.keys[block + 1], group), pages.offset(id, kDevice),
                      pages.bytes(id)});
  }
  return ranges;
}

std::vector<PageRange> Books::own_pages(Sequence& sequence, const std::string& secret,
                                        int tokens) const {
  Key base = sha256(secret.data(), secret.size());
  std::vector<PageRange> ranges;
  for_live_blocks(sequence.committed, tokens, [&](int group, int block) {
    const auto& held = sequence.holdings[group].pages;
    if (block >= std::ssize(held)) return;
    int32_t place[] = {group, block};
    ranges.push_back({chain(base, place, sizeof place), pages.offset(held[block], kDevice),
                      pages.bytes(held[block])});
  });
  return ranges;
}

Key Books::fingerprint(Sequence& sequence) const {
  int end = std::min(sequence.committed, sequence.known()), blocks = end / block_tokens;
  extend_keys(sequence, blocks);
  Tokens tail = Tokens(sequence.tokens).subspan(blocks * block_tokens, end % block_tokens);
  return pages.tree.marks.extend(sequence.keys[blocks], tail);
}

}  // namespace kvflow
