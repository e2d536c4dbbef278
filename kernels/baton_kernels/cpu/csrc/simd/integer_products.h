// Products of codes with inputs that are rounded to integers, a block at a time.
//
// A block's sum is exact, and blocks are added in their order. So, as in tile.h, the shape of the
// tile that computed an output leaves no trace in its bits.
#pragma once

namespace baton::BATON_ISA {

// Inputs get twice the bits of the weights, which makes their own error small beside those.
template <Code kCode>
struct InputBlock {
  using Value = std::conditional_t<kCode == Code::int8, std::int16_t, std::int8_t>;

  Value values[block_inputs(kCode)];
  float scale, sum;  // the sum of the values, which meets the weights' zero
};

// As integers, the bits of magnitudes are in their order, and a NaN's are the highest.
template <int kRun = kLanes / 2>
BATON_INLINE float highest_magnitude(Ints bits) {
  const Ints other = Ints(shuffle<SwapRuns<kRun>>(Floats(bits), Floats(bits)));
  bits = bits > other ? bits : other;
  if constexpr (kRun > 1) return highest_magnitude<kRun / 2>(bits);
  return Floats(bits)[0];
}

// NaN or infinity becomes the block's scale, and so reaches every output.
template <Code kCode>
BATON_INLINE void round_block(const float* x, InputBlock<kCode>& block) {
  using Value = InputBlock<kCode>::Value;
  typedef Value Values __attribute__((vector_size(kLanes * sizeof(Value))));
  constexpr int kVectors = block_inputs(kCode) / kLanes;
  constexpr float kLargest = std::numeric_limits<Value>::max();
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Ints bits = Ints(splat(1e-30f));
  BATON_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const Ints own = Ints(load(x + i * kLanes)) & 0x7FFFFFFF;
    bits = bits > own ? bits : own;
  }
  const float highest = highest_magnitude(bits), inverse = kLargest / highest;
  Floats sum = {};
  BATON_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const Floats biased = load(x + i * kLanes) * inverse + kRounder;
    write(block.values + i * kLanes, __builtin_convertvector(Ints(biased), Values));
    sum += biased - kRounder;
  }
  block.scale = highest * (1 / kLargest);
  block.sum = sum_of_lanes(sum);
}

template <Code kCode>
void round_row(const float* x, Index width, InputBlock<kCode>* blocks) {
  constexpr Index kBlock = block_inputs(kCode);
  for (; width >= kBlock; width -= kBlock, x += kBlock) round_block(x, *blocks++);
  if (width == 0) return;
  float padded[kBlock] = {};
  std::copy_n(x, width, padded);
  round_block(padded, *blocks);
}

// The first or second half of a step, for every row.
template <Code kCode, int kWhich, int kRows>
BATON_INLINE void add_half_step(Across<Words> (&sums)[kRows], const std::uint32_t* step,
                                const InputBlock<kCode>* const (&x)[kRows], int input) {
  const Words low = load_levels<kCode, kWhich>(step);
  const Words high = load_levels<kCode, kWhich>(step + kLanes);
  BATON_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const auto* own = x[r]->values + input + kWhich * word_inputs(kCode) / 2;
    const Words inputs = Words{} + read<std::uint32_t>(own);
    if (kCode == Code::int8) {
      add_half_products(sums[r].low, low, inputs);
      add_half_products(sums[r].high, high, inputs);
    } else {
      add_byte_products(sums[r].low, low, inputs);
      add_byte_products(sums[r].high, high, inputs);
    }
  }
}

// A few rows times one whole panel. Fetches the memory that is `ahead` bytes past what it reads.
template <Code kCode, int kRows>
[[gnu::noinline]] void multiply_codes(const Matrix& matrix, Index index, Index panel,
                                      const InputBlock<kCode>* inputs, Index ahead, Sums out) {
  constexpr int kSteps = block_inputs(kCode) / word_inputs(kCode);
  const Index blocks = matrix.blocks;
  const std::uint32_t* step = matrix.panel_codes(index, panel);
  const InputBlock<kCode>* x[kRows];
  BATON_UNROLL
  for (int r = 0; r < kRows; ++r) x[r] = inputs + r * blocks;
  GroupCursor<kCode> group(matrix, index, panel);
  Across<Floats> totals[kRows] = {};

  for (Index block = 0; block < blocks; ++block, group.next_block()) {
    Across<Words> sums[kRows] = {};
    BATON_UNROLL
    for (int i = 0; i < kSteps; ++i, step += kPanelWidth) {
      BATON_UNROLL
      for (int byte = 0; byte < 4 * kPanelWidth; byte += kLine) {
        __builtin_prefetch(reinterpret_cast<const char*>(step) + ahead + byte);
      }
      add_half_step<kCode, 0>(sums, step, x, i * word_inputs(kCode));
      add_half_step<kCode, 1>(sums, step, x, i * word_inputs(kCode));
    }
    const Across<Floats> scales = group.scales(), offsets = group.offsets();
    BATON_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto add = [&](Floats& total, Words sum, Floats scale, Floats offset) {
        const Ints exact = kCode == Code::int8 ? Ints(sum) : total_of_byte_products(sum);
        total = fma(fma(offset, splat(x[r]->sum), to_floats(exact)), scale * x[r]->scale, total);
      };
      add(totals[r].low, sums[r].low, scales.low, offsets.low);
      add(totals[r].high, sums[r].high, scales.high, offsets.high);
      ++x[r];
    }
  }

  const Across<Floats> factors = group.factors();
  BATON_UNROLL
  for (int r = 0; r < kRows; ++r, out.data += out.stride) {
    store(out.data, totals[r].low * factors.low);
    store(out.data + kLanes, totals[r].high * factors.high);
  }
}

template <Code kCode, int kRows = kIntegerRows>
void multiply_some_rows(Index rows, const Matrix& matrix, Index index, Index panel,
                        const InputBlock<kCode>* inputs, Index ahead, Sums out) {
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      return multiply_some_rows<kCode, kRows - 1>(rows, matrix, index, panel, inputs, ahead, out);
    }
  }
  multiply_codes<kCode, kRows>(matrix, index, panel, inputs, ahead, out);
}

// Fills sums [rows, panels × kPanelWidth].
template <Code kCode>
void sweep_codes(const Product& task, const Matrix& matrix, const InputBlock<kCode>* inputs,
                 float* sums) {
  constexpr Index kStreamBytes = 2048;  // by which a single pass reads ahead
  const Index passes = ceil_div(task.rows, kIntegerRows), stride = task.panels * kPanelWidth;
  const Index fewest = task.rows / passes, longer = task.rows % passes;
  // With several passes, the next panel comes in behind this one.
  const Index ahead = passes == 1 ? kStreamBytes : matrix.steps * 4 * kPanelWidth;
  for (Index panel = 0; panel < task.panels; ++panel) {
    for (Index pass = 0, first = 0; pass < passes; ++pass) {
      const Index rows = fewest + (pass < longer);
      multiply_some_rows<kCode>(rows, matrix, task.matrix, task.first_panel + panel,
                                inputs + first * matrix.blocks, pass + 1 == passes ? ahead : 0,
                                {sums + first * stride + panel * kPanelWidth, stride});
      first += rows;
    }
  }
}

}  // namespace baton::BATON_ISA
