#include "books/key_chain.h"

#include "books/encoder_chain.h"

namespace kvflow {
namespace {

Key key_in_group(const Key& block, int32_t group) { return chain(block, &group, sizeof group); }

}  // namespace

// keys[i] covers the first i blocks.
void KeyChain::extend(Sequence& sequence, int blocks) const {
  std::vector<Key>& keys = sequence.keys;
  const PrefixTree& tree = pages.tree;
  // With stores the tree has keys of its own, so what it holds is not hashed again.
  NodeId node = keys.empty() && tree.keyed() ? tree.find_root(sequence.scope) : kNoNode;
  if (keys.empty()) keys.push_back(sha256(sequence.scope.data(), sequence.scope.size()));
  while (std::ssize(keys) <= blocks) {
    Tokens block = Tokens(sequence.tokens)
                       .subspan((keys.size() - 1) * layout.block_tokens, layout.block_tokens);
    if (node != kNoNode) node = tree.find(node, block);
    keys.push_back(node != kNoNode ? tree.key(node) : tree.marks.extend(keys.back(), block));
  }
}

std::vector<Key> KeyChain::block_keys(Sequence& sequence, int blocks) const {
  blocks = std::min(blocks, sequence.known() / layout.block_tokens);
  extend(sequence, blocks);
  std::vector<Key>& keys = sequence.page_keys;
  for (int block = keys.size() / layout.size() + 1; block <= blocks; ++block) {
    for (int group = 0; group < layout.size(); ++group)
      keys.push_back(key_in_group(sequence.keys[block], group));
  }
  return {keys.begin(), keys.begin() + std::max(blocks, 0) * layout.size()};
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
