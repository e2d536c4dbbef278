// The compressor's pooling: a softmax over a few tokens, for each channel alone.
#pragma once

namespace baton::BATON_ISA {

BATON_INLINE Floats biased_scores(const PooledRow& row, Index first, Index width) {
  return load(row.scores + first, width - first) + load(row.bias + first, width - first);
}

// Whole rows are taken in turn, since each lies in its own part of the cache.
inline void pool(std::span<const PooledRow> rows, Index width, float* out, Scratch& scratch) {
  const Index padded = round_up(width, kLanes);
  float* highest = scratch.softmax.as<float>(3 * padded);
  float* totals = highest + padded;
  float* sums = totals + padded;
  std::fill_n(highest, padded, -INFINITY);
  std::fill_n(totals, 2 * padded, 0.0f);

  for (const PooledRow& row : rows) {
    for (Index i = 0; i < width; i += kLanes) {
      store(highest + i, max(biased_scores(row, i, width), load(highest + i)));
    }
  }
  for (const PooledRow& row : rows) {
    for (Index i = 0; i < width; i += kLanes) {
      const Floats weight = exp(biased_scores(row, i, width) - load(highest + i));
      store(totals + i, load(totals + i) + weight);
      store(sums + i, fma(weight, load(row.values + i, width - i), load(sums + i)));
    }
  }
  for (Index i = 0; i < width; i += kLanes) {
    store(out + i, load(sums + i) / load(totals + i), width - i);
  }
}

}  // namespace baton::BATON_ISA
