// The indexer's scores: Σₕ wₕ·ReLU(qₕ·kₛ), added in the order of the heads.
#pragma once

namespace baton::BATON_ISA {

// Adds some heads to the scores. `products` is [heads, columns].
inline void add_heads(const float* products, const float* weights, Range heads, Index columns,
                      float* scores) {
  for (Index column = 0; column < columns; column += kPanelWidth) {
    float* sums = scores + column;
    Across<Floats> score{};
    if (heads.first > 0) score = {load(sums), load(sums + kLanes)};
    for (Index head = heads.first; head < heads.first + heads.count; ++head) {
      const float* product = products + head * columns + column;
      const Floats weight = splat(weights[head]);
      score.low = fma(weight, max(Floats{}, load(product)), score.low);
      score.high = fma(weight, max(Floats{}, load(product + kLanes)), score.high);
    }
    store(sums, score.low), store(sums + kLanes, score.high);
  }
}

template <class Operand, class Stored>
void score_keys_as(const Indexer& op, Range tokens, Range positions, float* const* scores,
                   Scratch& scratch) {
  const Paged& keys = *op.keys;
  const Index heads = op.queries.shape[1], stride = padded_stride<Operand>(keys.width + 1);
  Operand* queries = scratch.operands.as<Operand>(tokens.count * heads * stride);
  for (Index row = 0; row < tokens.count * heads; ++row) {
    stage(op.queries.row(tokens.first + row / heads, row % heads), keys.width, 1,
          queries + row * stride);
  }

  const Index steps = ceil_div(keys.width, 2), panel_size = steps * kStepSize;
  const Index wide = panels_at_once(heads), columns = wide * kPanelWidth;
  const Index turns = ceil_div(heads, kTileRows) * ceil_div(kKeyBlock, columns);
  const Index end = positions.first + positions.count;
  const KeySource source{keys, op.tokens->pages(tokens.first), 0, nullptr, 0, end};
  Stored* panels = scratch.panels.as<Stored>(wide * panel_size);
  float* products = scratch.sums.as<float>(heads * columns);

  KeyBlock blocks[2], *block = blocks, *next = blocks + 1;
  block->locate(source, positions.first);
  for (Index first = positions.first; first < end; first += kKeyBlock, std::swap(block, next)) {
    next->locate(source, first + kKeyBlock);
    Lookahead lookahead(*next, {&op.keys, 1}, turns);
    const void* rows[kKeyBlock];
    block->read_rows<Stored>(keys, scratch.converted[0], rows);
    for (Index key = 0; key < block->count; key += columns) {
      const Index count = std::min(wide, ceil_div(block->count - key, kPanelWidth));
      for (Index p = 0, from = key; p < count; ++p, from += kPanelWidth) {
        panel_from_rows(rows + from, block->count - from, keys.width, panels + p * panel_size);
      }
      for (Index t = 0; t < tokens.count; ++t) {
        if (op.tokens->visible(tokens.first + t) <= first + key) continue;
        const Tile<Operand, Stored> tile{
            queries + t * heads * stride, stride, panels, panel_size, steps, products,
            count * kPanelWidth};
        const float* weights = op.head_weights.row(tokens.first + t);
        multiply_rows(tile, heads, count, [&](Index head, Index done) {
          add_heads(products, weights, {head, done}, count * kPanelWidth, scores[t] + first + key);
          lookahead.take_turn();
        });
      }
    }
  }
}

template <class Operand>
void score_keys(const Indexer& op, Range tokens, Range positions, float* const* scores,
                Scratch& scratch) {
  if (op.keys->dtype == Dtype::bfloat16) {
    return score_keys_as<Operand, Bf16>(op, tokens, positions, scores, scratch);
  }
  score_keys_as<Operand, Operand>(op, tokens, positions, scores, scratch);
}

}  // namespace baton::BATON_ISA
