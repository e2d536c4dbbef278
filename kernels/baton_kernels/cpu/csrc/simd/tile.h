// The one inner loop of products, attention and the indexer: a few rows times a few panels.
//
// Each lane of a sum belongs to one output, and adds its products in the order of the inputs. No
// sum crosses lanes, so the shape of the tile that computed an output leaves no trace in its bits.
#pragma once

namespace baton::BATON_ISA {

constexpr int kTileRows = 6;
constexpr int kLine = 64;                       // bytes
constexpr Index kScaleSteps = kScaleBlock / 2;  // steps that share a scale

// Memory to request while a tile runs: an address for each panel, which advances with each step.
struct Prefetch {
  const char* address = nullptr;
  Index panel_stride = 0, step = 0;
};

// Operand is float for FMA, or Bf16 for bf16 dot products. Stored is what the panels hold.
template <class Operand, class Stored>
struct Tile {
  const Operand* x;
  Index x_stride;
  const Stored* w;
  Index panel_stride, steps;
  float* sums;
  Index sums_stride;
  bool resume = false;            // whether these steps continue what `sums` holds
  const float* scales = nullptr;  // FP8's, one for each output and kScaleSteps steps
  Index scales_stride = 0;
  Prefetch ahead = {};
};

// A stride for rows of operands, odd in cache lines so that rows fall in different cache sets.
template <class T>
constexpr Index padded_stride(Index width) {
  return (ceil_div(width * sizeof(T), kLine) | 1) * kLine / sizeof(T);
}

// Writes a row as operands, and returns where the next step would start.
template <class Operand>
Operand* stage(const float* x, Index width, float factor, Operand* target) {
  convert(x, width, factor, target);
  if (width % 2) target[width] = Operand{};
  return target + round_up(width, 2);
}

template <int kWhich, int kRows, int kPanels, class Stored>
BATON_INLINE void add_input(Across<Floats> (&sums)[kRows][kPanels], const float* x, Index x_stride,
                            const Stored* w, Index panel_stride) {
  // Hides that both inputs come from the same words, which would otherwise be held in registers.
  if constexpr (kRows > 4) asm("" : "+r"(w) : "i"(kWhich));
  Across<Floats> weights[kPanels];
  BATON_UNROLL
  for (int p = 0; p < kPanels; ++p) weights[p] = load_step<kWhich>(w + p * panel_stride);
  BATON_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats input = splat(x[r * x_stride + kWhich]);
    BATON_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      sums[r][p].low = fma(input, weights[p].low, sums[r][p].low);
      sums[r][p].high = fma(input, weights[p].high, sums[r][p].high);
    }
  }
}

template <int kRows, int kPanels, class Operand, class Stored>
BATON_INLINE void add_step(Across<Floats> (&sums)[kRows][kPanels], const Operand* x, Index x_stride,
                           const Stored* w, Index panel_stride) {
  if constexpr (std::is_same_v<Operand, float>) {
    add_input<0>(sums, x, x_stride, w, panel_stride);
    add_input<1>(sums, x, x_stride, w, panel_stride);
  } else {
    Across<Words> weights[kPanels];
    BATON_UNROLL
    for (int p = 0; p < kPanels; ++p) weights[p] = load_pairs(w + p * panel_stride);
    BATON_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words inputs = Words{} + read<std::uint32_t>(x + r * x_stride);
      BATON_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        sums[r][p].low = dot(inputs, weights[p].low, sums[r][p].low);
        sums[r][p].high = dot(inputs, weights[p].high, sums[r][p].high);
      }
    }
  }
}

template <int kRows, int kPanels, class Operand, class Stored>
[[gnu::noinline]] void multiply_tile(const Tile<Operand, Stored>& tile, Index first_panel) {
  const Index x_stride = tile.x_stride, panel_stride = tile.panel_stride;
  const Index sums_stride = tile.sums_stride;
  const Operand* x = tile.x;
  const Stored* w = tile.w + first_panel * panel_stride;
  float* const out = tile.sums + first_panel * kPanelWidth;
  Prefetch ahead = tile.ahead;
  ahead.address += first_panel * ahead.panel_stride;

  // Scaled weights are summed from zero for each scale, and then added to the total in memory.
  const Index span = tile.scales ? kScaleSteps : tile.steps;
  for (Index done = 0; done < tile.steps; done += span) {
    Across<Floats> sums[kRows][kPanels];
    const bool resume = tile.resume || done > 0;
    BATON_UNROLL
    for (int i = 0; i < kRows * kPanels; ++i) {
      const float* from = out + i / kPanels * sums_stride + i % kPanels * kPanelWidth;
      Across<Floats>& sum = sums[i / kPanels][i % kPanels];
      sum.low = resume && !tile.scales ? load(from) : Floats{};
      sum.high = resume && !tile.scales ? load(from + kLanes) : Floats{};
    }

    const Operand* end = x + 2 * std::min(span, tile.steps - done);
    do {
      BATON_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        BATON_UNROLL
        for (int byte = 0; byte < int(kStepSize * sizeof(Stored)); byte += kLine) {
          __builtin_prefetch(ahead.address + p * ahead.panel_stride + byte, 0, 2);
        }
      }
      add_step(sums, x, x_stride, w, panel_stride);
      x += 2, w += kStepSize, ahead.address += ahead.step;
    } while (x != end);

    const float* scales = tile.scales;
    BATON_UNROLL
    for (int i = 0; i < kRows * kPanels; ++i) {
      const int p = i % kPanels;
      float* to = out + i / kPanels * sums_stride + p * kPanelWidth;
      Floats low = sums[i / kPanels][p].low, high = sums[i / kPanels][p].high;
      if (scales) {
        const float* scale =
            scales + (first_panel + p) * tile.scales_stride + done / kScaleSteps * kPanelWidth;
        low = fma(low, load(scale) * kFp8Unit, resume ? load(to) : Floats{});
        high = fma(high, load(scale + kLanes) * kFp8Unit, resume ? load(to + kLanes) : Floats{});
      }
      store(to, low), store(to + kLanes, high);
    }
  }
}

// Up to kTileRows rows times any number of panels.
template <int kRows = kTileRows, class Operand, class Stored>
void multiply(const Tile<Operand, Stored>& tile, Index rows, Index panels) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply<kRows - 1>(tile, rows, panels);
  }
  constexpr int kWide = tile_panels(kRows);
  Index panel = 0;
  for (; panel + kWide <= panels; panel += kWide) multiply_tile<kRows, kWide>(tile, panel);
  for (; panel < panels; ++panel) multiply_tile<kRows, 1>(tile, panel);
}

// Any number of rows, in passes of nearly equal size. After each, calls done(first row, rows).
// The passes share out the prefetch, so that memory streams evenly behind all of them.
template <class Operand, class Stored, class Done>
void multiply_rows(Tile<Operand, Stored> tile, Index rows, Index panels, const Done& done) {
  const Index passes = ceil_div(rows, kTileRows);
  const Index fewest = rows / passes, longer = rows % passes;
  const Index share = tile.ahead.step * tile.steps / passes;
  tile.ahead.step = ceil_div(tile.ahead.step, passes);
  for (Index pass = 0, first = 0; pass < passes; ++pass) {
    const Index count = fewest + (pass < longer);
    multiply(tile, count, panels);
    done(first, count);
    first += count;
    tile.x += count * tile.x_stride;
    tile.sums += count * tile.sums_stride;
    tile.ahead.address += share;
  }
}

// How many panels each pass of `multiply_rows` works on at once.
inline Index panels_at_once(Index rows) { return tile_panels(std::min<Index>(rows, kTileRows)); }

}  // namespace baton::BATON_ISA
