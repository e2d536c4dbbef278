// Attention with a running softmax: grouped-query and latent, dense and sparse, prefill and decode.
//
// A row is one head of one token. Each source's keys are taken in blocks that end at multiples of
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
    for (std::size_t part = 0; part < op.queries.size(); ++part) steps_ += steps_of(part);
    for (Index part = 0; part < op.values.count; ++part) value_panels_ += value_panels_of(part);
    wide_ = panels_at_once(rows_);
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
    for (std::size_t i = 0; i < op_.sources.size(); ++i) attend_to(op_.sources[i], task_.keys[i]);
    finish_rows();
  }

 private:
  // Values are gathered whole cache lines at a time: rows whose width is a power of two share a few
  // cache sets, so a line would be gone before a second visit.
  static constexpr Index kValuePanels = 64 / kPanelWidth;
  static constexpr Index kValuePanelSize = padded_stride<Stored>(kKeyBlock * kPanelWidth);
  static constexpr Index kScoreStride = padded_stride<float>(kKeyBlock);
  static constexpr Index kWeightStride = padded_stride<Operand>(kKeyBlock);

  Index width_of(Index cache) const { return op_.sources[0].caches[cache]->width; }
  Index steps_of(Index part) const { return ceil_div(width_of(part), 2); }
  Index value_width(Index part) const { return width_of(op_.values.first + part); }
  Index value_panels_of(Index part) const { return ceil_div(value_width(part), kPanelWidth); }
  Index head_of(Index row) const { return task_.heads.first + row % task_.heads.count; }

  float* row_of(const View<float>& view, Index row) const {
    return view.row(task_.tokens.first + row / task_.heads.count, head_of(row));
  }

  void begin_rows() {
    // The rows are short and far apart, which no hardware prefetcher follows.
    for (Index row = 0; row < rows_; ++row) {
      prefetch(row_of(op_.queries[0], row), width_of(0) * sizeof(float));
      prefetch(row_of(op_.out, row), op_.out.shape[2] * sizeof(float));
    }
    for (Index row = 0; row < rows_; ++row) {
      Operand* target = queries_ + row * query_stride_;
      for (std::size_t part = 0; part < op_.queries.size(); ++part) {
        target = stage(row_of(op_.queries[part], row), width_of(part), op_.scale, target);
      }
      softmax_[row] = op_.sinks ? Softmax{op_.sinks[head_of(row)], {1}} : Softmax{-INFINITY, {}};
    }
    std::fill_n(out_, rows_ * out_stride_, 0.0f);
  }

  void attend_to(const Attention::Source& source, const AttentionTask::Keys& keys) {
    const Index begin = *std::min_element(keys.begins, keys.begins + task_.tokens.count);
    const Index end = *std::max_element(keys.ends, keys.ends + task_.tokens.count);
    const KeySource where{*source.caches[0],
                          source.tokens->pages(task_.tokens.first),
                          task_.cache_head,
                          keys.positions,
                          begin,
                          end};
    // One for each gather and each pass that follows it.
    const Index turns =
        (1 + ceil_div(rows_, kTileRows)) *
        (ceil_div(kKeyBlock / kPanelWidth, wide_) + ceil_div(value_panels_, kValuePanels));
    KeyBlock blocks[2], *block = blocks, *next = blocks + 1;
    // Skipping whole panels leaves each key in its lane, and so changes no bit.
    Index first = begin / kPanelWidth * kPanelWidth;
    for (block->locate(where, first); first < end; std::swap(block, next)) {
      next->locate(where, first + block->count);
      Lookahead lookahead(*next, source.caches, turns);
      for (std::size_t i = 0; i < source.caches.size(); ++i) {
        block->read_rows<Stored>(*source.caches[i], scratch_.converted[i], keys_[i]);
      }
      score(block->count, lookahead);
      weigh(keys, first, block->count);
      float* out = out_;
      for (Index part = 0; part < op_.values.count; ++part) {
        add_values(part, block->count, out, lookahead);
        out += value_panels_of(part) * kPanelWidth;
      }
      first += block->count;
    }
  }

  void score(Index count, Lookahead& lookahead) {
    for (Index key = 0; key < count; key += wide_ * kPanelWidth) {
      const Index panels = std::min(wide_, ceil_div(count - key, kPanelWidth));
      Stored* target = panels_;
      for (Index first = key; first < key + panels * kPanelWidth; first += kPanelWidth) {
        for (std::size_t part = 0; part < op_.queries.size(); ++part) {
          panel_from_rows(keys_[part] + first, count - first, width_of(part), target);
          target += steps_of(part) * kStepSize;
        }
      }
      lookahead.take_turn();
      const Tile<Operand, Stored> tile{queries_, query_stride_, panels_,     steps_ * kStepSize,
                                       steps_,   scores_ + key, kScoreStride};
      multiply_rows(tile, rows_, panels, [&](Index, Index) { lookahead.take_turn(); });
    }
  }

  void weigh(const AttentionTask::Keys& keys, Index first, Index count) {
    for (Index token = 0, row = 0; token < task_.tokens.count; ++token) {
      const Index begin = std::clamp<Index>(keys.begins[token] - first, 0, count);
      const Index end = std::clamp<Index>(keys.ends[token] - first, 0, count);
      for (Index head = 0; head < task_.heads.count; ++head, ++row) {
        softmax_[row].add(scores_ + row * kScoreStride, begin, end, count,
                          weights_ + row * kWeightStride, out_ + row * out_stride_,
                          value_panels_ * kPanelWidth);
      }
    }
  }

  void add_values(Index part, Index count, float* out, Lookahead& lookahead) {
    const void* const* values = keys_[op_.values.first + part];
    const Index steps = ceil_div(count, 2), end = value_panels_of(part);
    for (Index panel = 0; panel < end; panel += kValuePanels) {
      const Index panels = std::min(kValuePanels, end - panel);
      const Index first = panel * kPanelWidth;
      panels_from_columns<kValuePanels>(values, count, first, value_width(part), panels_,
                                        kValuePanelSize);
      lookahead.take_turn();
      Tile<Operand, Stored> tile{weights_, kWeightStride, panels_,    kValuePanelSize,
                                 steps,    out + first,   out_stride_};
      tile.resume = true;
      multiply_rows(tile, rows_, panels, [&](Index, Index) { lookahead.take_turn(); });
    }
  }

  void finish_rows() {
    for (Index row = 0; row < rows_; ++row) {
      const float total = sum_of_lanes(load(softmax_[row].totals));
      const float* sums = out_ + row * out_stride_;
      float* target = row_of(op_.out, row);
      for (Index part = 0; part < op_.values.count; ++part) {
        convert(sums, value_width(part), 1 / total, target);
        sums += value_panels_of(part) * kPanelWidth;
        target += value_width(part);
      }
    }
  }

  const Attention& op_;
  const AttentionTask& task_;
  Scratch& scratch_;
  const void* keys_[Attention::kMostCaches][kKeyBlock];  // the present block's rows in each cache
  Index rows_, steps_ = 0, value_panels_ = 0, wide_, query_stride_, out_stride_;
  Operand *queries_, *weights_;
  Stored* panels_;
  float *scores_, *out_;  // in `out_`, each part of a value starts a panel
  Softmax* softmax_;
};

template <class Operand>
void attend(const Attention& op, const AttentionTask& task, Scratch& scratch) {
  bool all_bf16 = true;
  for (const Attention::Source& source : op.sources) {
    for (const Paged* cache : source.caches) all_bf16 &= cache->dtype == Dtype::bfloat16;
  }
  if (all_bf16) return Attender<Operand, Bf16>(op, task, scratch).run();
  Attender<Operand, Operand>(op, task, scratch).run();
}

}  // namespace baton::BATON_ISA
