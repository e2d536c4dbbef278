// Products with packed weights.
#pragma once

namespace baton::BATON_ISA {

constexpr Index kDepth = 512;         // steps that many rows share while they are in cache
constexpr Index kStreamAhead = 4096;  // bytes by which a single pass reads ahead, over its panels

inline void pack(const Matrix& matrix, Index index, Index panel,
                 std::span<const void* const> rows) {
  if (matrix.code != Code::none) return pack_codes(matrix, index, panel, rows);
  const auto fill = [&](auto* target) {
    panel_from_rows(rows.data(), rows.size(), matrix.in, target);
  };
  if (matrix.dtype == Dtype::float32) fill(matrix.panel<float>(index, panel));
  if (matrix.dtype == Dtype::bfloat16) fill(matrix.panel<Bf16>(index, panel));
  if (matrix.dtype == Dtype::float8) fill(matrix.panel<Fp8>(index, panel));
}

// The same tile on a decoded copy of its weights. Decoding takes over half of the prefetch.
template <class Operand>
Tile<Operand, Decoded> decode(const Tile<Operand, Fp8>& tile, Index panels, Buffer& spare) {
  const Index steps = tile.steps, panel_size = steps * kStepSize, pace = tile.ahead.step / 2;
  Decoded* decoded = spare.as<Decoded>(panels * panel_size);
  for (Index p = 0; p < panels; ++p) {
    const Fp8* source = tile.w + p * tile.panel_stride;
    const char* ahead = tile.ahead.address + p * tile.ahead.panel_stride;
    BATON_PRAGMA(GCC unroll 4)
    for (Index step = 0; step < steps; ++step) {
      prefetch(ahead + step * pace);
      decode_step(source + step * kStepSize, decoded + p * panel_size + step * kStepSize);
    }
  }
  const Prefetch rest{tile.ahead.address + steps * pace, tile.ahead.panel_stride, pace};
  return {tile.x,           tile.x_stride, decoded,     panel_size,         steps, tile.sums,
          tile.sums_stride, tile.resume,   tile.scales, tile.scales_stride, rest};
}

// Fills sums [rows, panels × kPanelWidth], calling done(rows, columns) as each part is complete.
template <class Stored, class Operand, class Done>
void sweep_as(const Product& task, const Matrix& matrix, const Operand* x, float* sums,
              Scratch& scratch, const Done& done) {
  constexpr bool kFp8 = std::is_same_v<Stored, Fp8>;
  constexpr bool kTilesCanRead = !kFp8 || kTilesReadFp8 || std::is_same_v<Operand, Bf16>;
  constexpr Index kStepBytes = kStepSize * sizeof(Stored);
  const bool one_pass = task.rows <= kTileRows, streaming = one_pass && kTilesCanRead;
  const Index panel_size = matrix.panel_size();
  const Index wide =
      std::min<Index>(panels_at_once(task.rows), streaming ? task.panels : 64 / kPanelWidth);
  const Index lead = kStreamAhead / std::max<Index>(wide, 2) / sizeof(Stored);
  // A slice is all of a stream, what L1 holds if it is decoded for one pass, or else about kDepth.
  const Index depth =
      streaming  ? matrix.steps
      : one_pass ? kScaleSteps
                 : round_up(ceil_div(matrix.steps, ceil_div(matrix.steps, kDepth)), kScaleSteps);

  for (Index panel = 0; panel < task.panels; panel += wide) {
    const Index panels = std::min(wide, task.panels - panel);
    const Stored* start = matrix.panel<Stored>(task.matrix, task.first_panel + panel);
    for (Index step = 0; step < matrix.steps; step += depth) {
      Tile<Operand, Stored> tile{.x = x + 2 * step,
                                 .x_stride = padded_stride<Operand>(matrix.in + 1),
                                 .w = start + step * kStepSize,
                                 .panel_stride = panel_size,
                                 .steps = std::min(depth, matrix.steps - step),
                                 .sums = sums + panel * kPanelWidth,
                                 .sums_stride = task.panels * kPanelWidth,
                                 .resume = step > 0};
      if (kFp8) {
        tile.scales = matrix.panel_scales(task.matrix, task.first_panel + panel) +
                      step / kScaleSteps * kPanelWidth;
        tile.scales_stride = matrix.blocks * kPanelWidth;
      }
      // A stream reads a little ahead of itself. Otherwise the next slice comes in behind this one.
      const bool last = step + tile.steps == matrix.steps;
      const Stored* next = streaming ? tile.w + lead
                           : last    ? start + panels * panel_size
                                     : tile.w + tile.steps * kStepSize;
      tile.ahead = {reinterpret_cast<const char*>(next), matrix.steps * kStepBytes, kStepBytes};

      const auto finish = [&](Index first, Index count) {
        if (last) done(Range{first, count}, Range{panel * kPanelWidth, panels * kPanelWidth});
      };
      if constexpr (kTilesCanRead) {
        if (!kFp8 || streaming) multiply_rows(tile, task.rows, panels, finish);
      }
      if constexpr (kFp8) {
        if (!streaming)
          multiply_rows(decode(tile, panels, scratch.panels), task.rows, panels, finish);
      }
    }
  }
}

// In float32, a panel of codes is widened and then multiplied like any other.
inline void sweep_widened(const Product& task, const Matrix& matrix, const float* x, float* sums,
                          Scratch& scratch) {
  float* weights =
      scratch.panels.as<float>(matrix.blocks * block_inputs(matrix.code) * kPanelWidth);
  for (Index panel = 0; panel < task.panels; ++panel) {
    dequantise(matrix, task.matrix, task.first_panel + panel, weights);
    const Tile<float, float> tile{.x = x,
                                  .x_stride = padded_stride<float>(matrix.in + 1),
                                  .w = weights,
                                  .panel_stride = 0,
                                  .steps = ceil_div(matrix.in, 2),
                                  .sums = sums + panel * kPanelWidth,
                                  .sums_stride = task.panels * kPanelWidth};
    multiply_rows(tile, task.rows, 1, [](Index, Index) {});
  }
}

// The task's inputs as rows of T, which write(row, target) makes unless the task before left them.
template <class T, class Write>
const T* staged(const Product& task, Code code, Index stride, Scratch& scratch,
                const Write& write) {
  T* x = scratch.operands.as<T>(task.rows * stride);
  if (scratch.staged != task.inputs || scratch.staged_for != code) {
    for (Index r = 0; r < task.rows; ++r) write(task.inputs[r], x + r * stride);
    scratch.staged = task.inputs;
    scratch.staged_for = code;
  }
  return x;
}

template <class Operand, class Done>
void sweep(const Product& task, const Matrix& matrix, float* sums, Scratch& scratch,
           const Done& done) {
  const Range all_rows{0, task.rows}, all_columns{0, task.panels * kPanelWidth};
  if (matrix.code != Code::none && task.may_round) {
    with_code(matrix.code, [&](auto code) {
      const auto round = [&](const float* row, auto* target) { round_row(row, matrix.in, target); };
      const auto* x = staged<InputBlock<code>>(task, code, matrix.blocks, scratch, round);
      sweep_codes(task, matrix, x, sums);
    });
    return done(all_rows, all_columns);
  }
  const auto convert = [&](const float* row, Operand* target) { stage(row, matrix.in, 1, target); };
  const Index stride = padded_stride<Operand>(matrix.in + 1);
  const Operand* x = staged<Operand>(task, Code::none, stride, scratch, convert);
  if (matrix.dtype == Dtype::float8) sweep_as<Fp8>(task, matrix, x, sums, scratch, done);
  if (matrix.dtype == Dtype::bfloat16) sweep_as<Bf16>(task, matrix, x, sums, scratch, done);
  if constexpr (std::is_same_v<Operand, float>) {
    if (matrix.dtype == Dtype::float32) sweep_as<float>(task, matrix, x, sums, scratch, done);
    if (matrix.code != Code::none) {
      sweep_widened(task, matrix, x, sums, scratch);
      done(all_rows, all_columns);
    }
  }
}

inline Index task_panels(Index rows) {
  return std::max<Index>(panels_at_once(rows), 64 / kPanelWidth);
}

// In this order of operands, NaN passes through each bound.
BATON_INLINE Floats gated(Floats up, Floats gate, float limit) {
  return max(splat(-limit), min(splat(limit), up)) * silu(min(splat(limit), gate));
}

template <class Operand>
void multiply_product(const Product& task, Scratch& scratch) {
  const Matrix& weight = *task.weight;
  const Index width = task.panels * kPanelWidth, origin = task.first_panel * kPanelWidth;
  float* sums = scratch.sums.as<float>(2 * task.rows * width);
  float* gates = task.gate ? sums + task.rows * width : nullptr;
  if (gates) sweep<Operand>(task, *task.gate, gates, scratch, [](Range, Range) {});
  sweep<Operand>(task, weight, sums, scratch, [&](Range rows, Range columns) {
    const Index end = std::min(columns.first + columns.count, weight.out - origin);
    for (Index r = rows.first; r < rows.first + rows.count; ++r) {
      for (Index c = columns.first; c < end; c += kLanes) {
        Floats value = load(sums + r * width + c);
        if (gates) value = gated(value, load(gates + r * width + c), task.limit);
        store(task.outputs[r] + origin + c, value, end - c);
      }
    }
  });
}

template <class Total>
void sum_terms(std::span<float* const> terms, const float* weights, Index width, Total* out) {
  constexpr Index kChunk = 256;
  for (Index first = 0; first < width; first += kChunk) {
    const Index count = std::min(kChunk, width - first);
    double totals[kChunk] = {};
    for (std::size_t j = 0; j < terms.size(); ++j) {
      if (!terms[j]) continue;
      for (Index i = 0; i < count; ++i) totals[i] += terms[j][first + i] * weights[j];
    }
    for (Index i = 0; i < count; ++i) out[first + i] = Total(totals[i]);
  }
}

}  // namespace baton::BATON_ISA
