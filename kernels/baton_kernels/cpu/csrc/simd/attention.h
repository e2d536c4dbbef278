// Attention with a running softmax: grouped-query and latent, dense and sparse, prefill and decode.
//
// A row is one head of one token. Its keys are taken in blocks that start at multiples of
// kKeyBlock, and a key that it cannot see has probability exactly 0, so other rows do not affect
// it.
#pragma once

namespace baton::BATON_ISA {

// The softmax of one row so far.
struct Softmax {
  float highest;
  float totals[kLanes];  // of exp(score − highest)

  // Turns the scores [begin, end) into `count` weights, the others 0, and rescales `out` if the
  // highest score rises.
  template <class Operand>
  void add(float* scores, Index begin, Index end, Index count, Operand* weights, float* out,
           Index width) {
    const Index padded = round_up(count, kLanes);
    if (begin == end) {  // before a row's first key, score − highest would be ∞ − ∞
      std::fill_n(weights, padded, Operand{});
      return;
    }
    std::fill(scores, scores + begin, -INFINITY);
    std::fill(scores + end, scores + padded, -INFINITY);
    Floats total = load(totals);
    if (const float top = BATON_ISA::highest(scores, padded); top > highest) {
      const Floats shrink = exp(splat(highest - top));
      for (Index i = 0; i < width; i += kLanes) store(out + i, load(out + i) * shrink);
      total *= shrink;
      highest = top;
    }
    const Floats shift = splat(highest);
    for (Index i = 0; i < padded; i += kLanes) {
      const Floats weight = exp(load(scores + i) - shift);
      store(weights + i, weight);
      total += weight;
    }
    store(totals, total);
  }
};

// Stored is the type of the panels that keys and values are gathered into.
template <class Operand, class Stored>
class Attender {
 public:
  Attender(const Attention& op, const AttentionTask& task, Scratch& scratch)
      : op_(op), task_(task), scratch_(scratch), rows_(task.tokens.count * task.heads.count) {
    for (const Attention::Part& part : op.parts) {
      steps_ += ceil_div(part.keys->width, 2);
      caches_[cache_count_++] = part.keys;
    }
    if (op.values != caches_[0]) caches_[cache_count_++] = op.values;
    wide_ = panels_at_once(rows_);
    value_panels_ = ceil_div(op.values->width, kPanelWidth);
    query_stride_ = padded_stride<Operand>(2 * steps_);
    out_stride_ = padded_stride<float>(value_panels_ * kPanelWidth);
    queries_ = scratch.operands.as<Operand>(rows_ * query_stride_);
    panels_ = scratch.panels.as<Stored>(
        std::max(wide_ * steps_ * kStepSize, kValuePanels * kValuePanelSize));
    scores_ = scratch.scores.as<float>(rows_ * kScoreStride);
    weights_ = scratch.probabilities.as<Operand>(rows_ * kWeightStride);
    softmax_ = scratch.softmax.as<Softmax>(rows_);
    out_ = scratch.sums.as<float>(rows_ * out_stride_);
  }

  void run() {
    begin_rows();
    const Index begin = *std::min_element(task_.begins, task_.begins + task_.tokens.count);
    const Index end = *std::max_element(task_.ends, task_.ends + task_.tokens.count);
    const KeySource source{*op_.values,
                           op_.tokens->pages(task_.tokens.first),
                           task_.cache_head,
                           task_.positions,
                           begin,
                           end};
    // One for each gather and each pass that follows it.
    const Index turns =
        (1 + ceil_div(rows_, kTileRows)) *
        (ceil_div(kKeyBlock / kPanelWidth, wide_) + ceil_div(value_panels_, kValuePanels));
    KeyBlock blocks[2], *block = blocks, *next = blocks + 1;
    const Index first_block = begin / kKeyBlock * kKeyBlock;
    block->locate(source, first_block);
    for (Index first = first_block; first < end; first += kKeyBlock, std::swap(block, next)) {
      next->locate(source, first + kKeyBlock);
      Lookahead lookahead(*next, {caches_, cache_count_}, turns);
      for (std::size_t i = 0; i < cache_count_; ++i) {
        block->read_rows<Stored>(*caches_[i], scratch_.converted[i], keys_[i]);
      }
      score(block->count, lookahead);
      weigh(first, block->count);
      add_values(block->count, lookahead);
    }
    finish_rows();
  }

 private:
  // Values are gathered whole cache lines at a time: rows whose width is a power of two share a few
  // cache sets, so a line would be gone before a second visit.
  static constexpr Index kValuePanels = 64 / kPanelWidth;
  static constexpr Index kValuePanelSize = padded_stride<Stored>(kKeyBlock * kPanelWidth);
  static constexpr Index kScoreStride = padded_stride<float>(kKeyBlock);
  static constexpr Index kWeightStride = padded_stride<Operand>(kKeyBlock);

  float* row_of(const View<float>& view, Index row) const {
    return view.row(task_.tokens.first + row / task_.heads.count,
                    task_.heads.first + row % task_.heads.count);
  }

  void begin_rows() {
    // The rows are short and far apart, which no hardware prefetcher follows.
    for (Index row = 0; row < rows_; ++row) {
      prefetch(row_of(op_.parts[0].queries, row), caches_[0]->width * sizeof(float));
      prefetch(row_of(op_.out, row), op_.values->width * sizeof(float));
    }
    for (Index row = 0; row < rows_; ++row) {
      Operand* target = queries_ + row * query_stride_;
      for (const Attention::Part& part : op_.parts) {
        target = stage(row_of(part.queries, row), part.keys->width, op_.scale, target);
      }
      softmax_[row] = {-INFINITY, {}};
    }
    std::fill_n(out_, rows_ * out_stride_, 0.0f);
  }

  void score(Index count, Lookahead& lookahead) {
    for (Index key = 0; key < count; key += wide_ * kPanelWidth) {
      const Index panels = std::min(wide_, ceil_div(count - key, kPanelWidth));
      Stored* target = panels_;
      for (Index first = key; first < key + panels * kPanelWidth; first += kPanelWidth) {
        for (std::size_t part = 0; part < op_.parts.size(); ++part) {
          panel_from_rows(keys_[part] + first, count - first, caches_[part]->width, target);
          target += ceil_div(caches_[part]->width, 2) * kStepSize;
        }
      }
      lookahead.take_turn();
      const Tile<Operand, Stored> tile{queries_, query_stride_, panels_,     steps_ * kStepSize,
                                       steps_,   scores_ + key, kScoreStride};
      multiply_rows(tile, rows_, panels, [&](Index, Index) { lookahead.take_turn(); });
    }
  }

  void weigh(Index first, Index count) {
    for (Index token = 0, row = 0; token < task_.tokens.count; ++token) {
      const Index begin = std::clamp<Index>(task_.begins[token] - first, 0, count);
      const Index end = std::clamp<Index>(task_.ends[token] - first, 0, count);
      for (Index head = 0; head < task_.heads.count; ++head, ++row) {
        softmax_[row].add(scores_ + row * kScoreStride, begin, end, count,
                          weights_ + row * kWeightStride, out_ + row * out_stride_,
                          op_.values->width);
      }
    }
  }

  void add_values(Index count, Lookahead& lookahead) {
    const void* const* values = keys_[op_.values == caches_[0] ? 0 : cache_count_ - 1];
    const Index steps = ceil_div(count, 2);
    for (Index panel = 0; panel < value_panels_; panel += kValuePanels) {
      const Index panels = std::min(kValuePanels, value_panels_ - panel);
      const Index first = panel * kPanelWidth;
      panels_from_columns<kValuePanels>(values, count, first, op_.values->width, panels_,
                                        kValuePanelSize);
      lookahead.take_turn();
      Tile<Operand, Stored> tile{weights_,        kWeightStride, panels_,
                                 kValuePanelSize, steps,         out_ + panel * kPanelWidth,
                                 out_stride_};
      tile.resume = true;
      multiply_rows(tile, rows_, panels, [&](Index, Index) { lookahead.take_turn(); });
    }
  }

  void finish_rows() {
    for (Index row = 0; row < rows_; ++row) {
      const float total = sum_of_lanes(load(softmax_[row].totals));
      convert(out_ + row * out_stride_, op_.values->width, 1 / total, row_of(op_.out, row));
    }
  }

  const Attention& op_;
  const AttentionTask& task_;
  Scratch& scratch_;
  const Paged*
      caches_[3];  // the parts' keys, then the values unless they are the first part's keys
  const void* keys_[3][kKeyBlock];  // the present block's rows in each
  std::size_t cache_count_ = 0;
  Index rows_, steps_ = 0, wide_, value_panels_, query_stride_, out_stride_;
  Operand *queries_, *weights_;
  Stored* panels_;
  float *scores_, *out_;
  Softmax* softmax_;
};

template <class Operand>
void attend(const Attention& op, const AttentionTask& task, Scratch& scratch) {
  bool all_bf16 = op.values->dtype == Dtype::bfloat16;
  for (const Attention::Part& part : op.parts) all_bf16 &= part.keys->dtype == Dtype::bfloat16;
  if (all_bf16) return Attender<Operand, Bf16>(op, task, scratch).run();
  Attender<Operand, Operand>(op, task, scratch).run();
}

}  // namespace baton::BATON_ISA
