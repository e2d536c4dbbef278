#include "top.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace baton {
namespace {

// An integer that orders as the score does. Adding zero turns −0 into +0.
std::uint32_t order_key(float score) {
  const auto bits = std::bit_cast<std::int32_t>(std::max(-INFINITY, score + 0.0f));
  return bits ^ (bits >> 31 | INT32_MIN);
}

struct Cut {
  std::uint32_t key;  // of the last score taken
  Index ties;         // how many scores with that key are taken
};

// A radix selection: each round fixes more leading bits of the key, and drops the other keys.
Cut find_cut(const std::uint32_t* keys, Index size, Index count, std::uint32_t* survivors) {
  constexpr std::uint32_t kBuckets = 1 << 11;
  for (int shift : {21, 10, 0}) {
    std::int32_t histogram[kBuckets] = {};
    for (Index i = 0; i < size; ++i) ++histogram[(keys[i] >> shift) % kBuckets];
    std::uint32_t bucket = kBuckets - 1;
    while (histogram[bucket] < count) count -= histogram[bucket--];
    Index kept = 0;
    for (Index i = 0; i < size; ++i) {
      const std::uint32_t key = keys[i];
      survivors[kept] = key;
      kept += (key >> shift) % kBuckets == bucket;
    }
    keys = survivors;
    size = kept;
  }
  return {keys[0], count};
}

}  // namespace

void rank_top(const float* scores, Index size, Index count, std::int32_t* indices) {
  if (count == 0) return;
  const auto better = [&](std::int32_t a, std::int32_t b) {
    const std::uint32_t key_a = order_key(scores[a]), key_b = order_key(scores[b]);
    return key_a != key_b ? key_a > key_b : a < b;
  };
  std::int32_t* end = indices + count;
  std::iota(indices, end, 0);
  std::make_heap(indices, end, better);  // the worst so far is on top
  for (Index i = count; i < size; ++i) {
    if (scores[i] <= scores[indices[0]] || !better(i, indices[0])) continue;
    std::pop_heap(indices, end, better);
    end[-1] = i;
    std::push_heap(indices, end, better);
  }
  std::sort_heap(indices, end, better);
}

void select_top(const float* scores, Index size, Index count, std::int32_t* indices,
                Buffer& spare) {
  auto* keys = spare.as<std::uint32_t>(2 * size);
  for (Index i = 0; i < size; ++i) keys[i] = order_key(scores[i]);
  Cut cut = find_cut(keys, size, count, keys + size);
  for (Index i = 0, taken = 0; taken < count; ++i) {
    indices[taken] = i;
    taken += keys[i] == cut.key ? cut.ties-- > 0 : keys[i] > cut.key;
  }
}

}  // namespace baton
