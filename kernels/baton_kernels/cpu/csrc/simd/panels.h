// Arranging weights, keys and values as panels (see Matrix), and reading a panel's steps.
#pragma once

namespace baton::BATON_ISA {

BATON_INLINE Across<Words> load_pairs(const Bf16* step) {
  return {read<Words>(step), read<Words>(step + 2 * kLanes)};
}

template <int kWhich>
BATON_INLINE Across<Floats> load_step(const Bf16* step) {
  const Across<Words> pairs = load_pairs(step);
  return {unpair<kWhich>(pairs.low), unpair<kWhich>(pairs.high)};
}

template <int kWhich>
BATON_INLINE Across<Floats> load_step(const float* step) {
  return {load(step + kWhich * kPanelWidth), load(step + kWhich * kPanelWidth + kLanes)};
}

// Makes one panel whose outputs are `count` rows; the last is repeated to fill it. A float32 and a
// bf16 pair are both one word, so both layouts are a transposition of words.
template <class Stored>
void panel_from_rows(const void* const* rows, Index count, Index width, Stored* panel) {
  const Index bytes = width * sizeof(Stored), words = round_up(width, 2) * sizeof(Stored) / 4;
  for (int first = 0; first < kPanelWidth; first += kLanes) {
    const char* sources[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      sources[i] = static_cast<const char*>(rows[std::min<Index>(first + i, count - 1)]);
    }
    float* target = reinterpret_cast<float*>(panel) + first;
    Index word = 0;
    for (; 4 * (word + kLanes) <= bytes; word += kLanes) {
      Floats block[kLanes];
      BATON_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = read<Floats>(sources[i] + 4 * word);
      transpose(block);
      BATON_UNROLL
      for (int i = 0; i < kLanes; ++i) write(target + (word + i) * kPanelWidth, block[i]);
    }
    if (word == words) continue;
    Floats block[kLanes] = {};
    for (int i = 0; i < kLanes; ++i)
      std::memcpy(&block[i], sources[i] + 4 * word, bytes - 4 * word);
    transpose(block);
    for (int i = 0; word + i < words; ++i) write(target + (word + i) * kPanelWidth, block[i]);
  }
}

inline void panel_from_rows(const void* const* rows, Index count, Index width, Fp8* panel) {
  std::fill_n(panel + (ceil_div(width, 2) - 1) * kStepSize, kStepSize, Fp8{});
  for (Index i = 0; i < kPanelWidth; ++i) {
    const auto* row = static_cast<const Fp8*>(rows[std::min(i, count - 1)]);
    Fp8* target = panel + 2 * i;
    for (Index k = 0; k + 1 < width; k += 2, target += kStepSize) std::memcpy(target, row + k, 2);
    if (width % 2) *target = row[width - 1];
  }
}

// Makes one panel whose *inputs* are `count` rows, and whose outputs are their columns from
// `first`.
template <class Stored>
void panel_from_columns(const void* const* rows, Index count, Index first, Index width,
                        Stored* panel) {
  const Index columns = std::min<Index>(width - first, kPanelWidth);
  Stored padded[2][kPanelWidth] = {};
  for (Index i = 0; i < count; i += 2, panel += kStepSize) {
    const Stored* a = static_cast<const Stored*>(rows[i]) + first;
    const Stored* b = static_cast<const Stored*>(rows[std::min(i + 1, count - 1)]) + first;
    if (columns < kPanelWidth) [[unlikely]] {
      std::copy_n(a, columns, padded[0]), a = padded[0];
      std::copy_n(b, columns, padded[1]), b = padded[1];
    }
    BATON_UNROLL
    for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
      if constexpr (std::is_same_v<Stored, Bf16>) {
        write(panel + 2 * lane, extend(a + lane) | extend(b + lane) << 16);
      } else {
        store(panel + lane, load(a + lane));
        store(panel + kPanelWidth + lane, load(b + lane));
      }
    }
  }
}

// Rewrites steps in a wider type, exactly.
template <class Stored, class Wide>
void widen_steps(const Stored* source, Index steps, Wide* target) {
  for (Index step = 0; step < steps; ++step, source += kStepSize, target += kStepSize) {
    if constexpr (std::is_same_v<Wide, Bf16>) {
      const Across<Words> pairs = load_pairs(source);
      write(target, pairs.low), write(target + 2 * kLanes, pairs.high);
    } else {
      const Across<Floats> first = load_step<0>(source), second = load_step<1>(source);
      store(target, first.low), store(target + kLanes, first.high);
      store(target + 2 * kLanes, second.low), store(target + 3 * kLanes, second.high);
    }
  }
}

}  // namespace baton::BATON_ISA
