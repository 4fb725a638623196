#include "books/key_chain.h"

#include "books/encoder_chain.h"

namespace kvflow {
namespace {

Key key_in_group(const Key& block, int32_t group) { return chain(block, &group, sizeof group); }

void add_page_keys(std::span<const Key> keys, int groups, std::vector<Key>& page_keys) {
  for (size_t block = page_keys.size() / groups + 1; block < keys.size(); ++block) {
    for (int group = 0; group < groups; ++group)
      page_keys.push_back(key_in_group(keys[block], group));
  }
}

}  // namespace

void Hashing::run() {
  size_t begin = 0;
  for (size_t end : std::exchange(ends, {})) {
    keys.push_back(chain(keys.back(), spelled.data() + begin, (end - begin) * sizeof(Token)));
    begin = end;
  }
  add_page_keys(keys, groups, page_keys);
}

// keys[i] covers the first i blocks.
Tokens KeyChain::block_after(const Sequence& sequence, size_t keys) const {
  return Tokens(sequence.tokens).subspan((keys - 1) * layout.block_tokens, layout.block_tokens);
}

// What the tree has a key for is not hashed again.
void KeyChain::take_from_tree(Sequence& sequence, int blocks) const {
  std::vector<Key>& keys = sequence.keys;
  if (!keys.empty()) return;
  const PrefixTree& tree = pages.tree;
  keys.push_back(sha256(sequence.scope.data(), sequence.scope.size()));
  NodeId node = tree.find_root(sequence.scope);
  while (node != kNoNode && std::ssize(keys) <= blocks) {
    node = tree.find(node, block_after(sequence, keys.size()));
    if (node == kNoNode || !tree[node].keyed) return;
    keys.push_back(tree.key(node));
  }
}

void KeyChain::extend(Sequence& sequence, int blocks) const {
  take_from_tree(sequence, blocks);
  std::vector<Key>& keys = sequence.keys;
  while (std::ssize(keys) <= blocks)
    keys.push_back(pages.tree.marks.extend(keys.back(), block_after(sequence, keys.size())));
}

Hashing KeyChain::begin_hashing(Sequence& sequence, int blocks) const {
  blocks = std::min(blocks, sequence.known() / layout.block_tokens);
  take_from_tree(sequence, blocks);
  Hashing hashing{layout.size(), sequence.keys, sequence.page_keys, {}, {}};
  hashing.spelled.reserve(size_t(blocks) * layout.block_tokens);
  for (int keys = std::ssize(hashing.keys); keys <= blocks; ++keys) {
    pages.tree.marks.spell(block_after(sequence, keys), hashing.spelled);
    hashing.ends.push_back(hashing.spelled.size());
  }
  return hashing;
}

void KeyChain::end_hashing(Sequence& sequence, Hashing& hashing) const {
  if (sequence.keys.empty() || sequence.keys.size() > hashing.keys.size()) return;
  if (sequence.keys.back() != hashing.keys[sequence.keys.size() - 1]) return;
  sequence.keys.swap(hashing.keys);
  sequence.page_keys.swap(hashing.page_keys);
}

std::vector<Key> KeyChain::block_keys(Sequence& sequence, int blocks) const {
  blocks = std::clamp(blocks, 0, sequence.known() / layout.block_tokens);
  extend(sequence, blocks);
  std::vector<Key>& keys = sequence.page_keys;
  add_page_keys(std::span(sequence.keys).first(blocks + 1), layout.size(), keys);
  return {keys.begin(), keys.begin() + blocks * layout.size()};
}

std::vector<Key> KeyChain::encoder_keys(const Sequence& sequence) const {
  std::vector<Key> keys;
  if (!sequence.encoder.length) return keys;
  const EncoderChain encoder(layout, sequence);
  Key key = sha256(encoder.scope.data(), encoder.scope.size());
  for (int block = 0; block < encoder.blocks; ++block) {
    key = pages.tree.marks.extend(key, encoder.tokens);
    for (int group : layout.encoder_groups) keys.push_back(key_in_group(key, group));
  }
  return keys;
}

Key KeyChain::page_key(PageId id) const {
  return key_in_group(pages.tree.key(pages[id].node), pages[id].group);
}

std::vector<KeyedPage> KeyChain::pages_to_load(Sequence& sequence) const {
  std::vector<KeyedPage> found;
  const std::vector<Key> encoded = encoder_keys(sequence);
  const std::vector<int>& encoders = layout.encoder_groups;
  for (auto [group, index, block, written] : sequence.to_load) {
    Key key;
    if (auto at = std::ranges::find(encoders, group); at != encoders.end()) {
      key = encoded[block * encoders.size() + (at - encoders.begin())];
    } else if (size_t row = block * layout.size() + group; row < sequence.page_keys.size()) {
      key = sequence.page_keys[row];
    } else {
      extend(sequence, block + 1);
      key = key_in_group(sequence.keys[block + 1], group);
    }
    PageId id = sequence.holdings[group].pages[index];
    found.push_back({key, id});
  }
  return found;
}

std::vector<KeyedPage> KeyChain::own_pages(Sequence& sequence, const std::string& secret,
                                           int tokens) const {
  Key base = sha256(secret.data(), secret.size());
  std::vector<KeyedPage> found;
  const bool in_step = std::min(tokens, sequence.reserved) > sequence.committed;
  layout.for_live_entries(sequence.position(layout), tokens, [&](const Entry& entry) {
    const auto& held = sequence.holdings[entry.group].pages;
    if (entry.index >= std::ssize(held) || (layout.draft_state(entry) && !in_step)) return;
    int32_t place[] = {entry.group, entry.index};
    found.push_back({chain(base, place, sizeof place), held[entry.index]});
  });
  return found;
}

Key KeyChain::fingerprint(Sequence& sequence) const {
  int end = std::min(sequence.committed, sequence.known()), blocks = end / layout.block_tokens;
  extend(sequence, blocks);
  Tokens tail =
      Tokens(sequence.tokens).subspan(blocks * layout.block_tokens, end % layout.block_tokens);
  return pages.tree.marks.extend(sequence.keys[blocks], tail);
}

}  // namespace kvflow
