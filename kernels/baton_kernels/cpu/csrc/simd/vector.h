// What is built from the primitives: loads and stores, shuffles, reductions and exp.
#pragma once

namespace baton::BATON_ISA {

BATON_INLINE Floats load(const float* source) { return read<Floats>(source); }
BATON_INLINE Floats load(const Bf16* source) { return Floats(extend(source) << 16); }
BATON_INLINE void store(float* target, Floats x) { write(target, x); }

// To nearest, ties to even, saturating.
BATON_INLINE void store(Fp8* target, Floats x) {
  const Floats size = min(Floats(Words(x) & 0x7FFFFFFF), splat(448));
  const Words bits = Words(size);
  const Words normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const Words subnormal = Words(size + 0x1p14f) & 0xF;  // floats there are 2⁻⁹ apart
  const Words code = x == x ? (size < 0x1p-6f ? subnormal : normal) : Words{} + 0x7F;
  write(target, __builtin_convertvector(code | (Words(x) >> 24 & 0x80), Bytes));
}

// The forms with `left` stay within that many elements, and read the lanes beyond as `padding`.
template <class T>
BATON_INLINE Floats load(const T* source, Index left, T padding = {}) {
  if (left >= kLanes) [[likely]]
    return load(source);
  T padded[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) padded[lane] = lane < left ? source[lane] : padding;
  return load(padded);
}

template <class T>
BATON_INLINE void store(T* target, Floats x, Index left) {
  if (left >= kLanes) [[likely]]
    return store(target, x);
  T whole[kLanes];
  store(whole, x);
  std::copy_n(whole, left, target);
}

template <class From, class To>
void convert(const From* source, Index count, float factor, To* target) {
  for (Index i = 0; i < count; i += kLanes) {
    store(target + i, load(source + i, count - i) * factor, count - i);
  }
}

constexpr std::int32_t kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// first, first + 1, ...
BATON_INLINE Ints counting(Index first) { return read<Ints>(kCounting) + std::int32_t(first); }

// Lane i of the result is lane Pattern::source(i) of a followed by b.
template <class Pattern, int... kLane>
BATON_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::source(kLane)...});
#endif
}

template <class Pattern>
BATON_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Within each four lanes, alternates between the first or second halves of a and b.
template <int kWhich>
struct Zip {
  static constexpr int source(int i) { return i / 4 * 4 + 2 * kWhich + i % 4 / 2 + i % 2 * kLanes; }
};

// Alternates between the even or odd runs of a and b.
template <int kRun, int kWhich>
struct Runs {
  static constexpr int source(int i) {
    return (i & ~kRun) + kWhich * kRun + (i & kRun ? kLanes : 0);
  }
};

template <int kRun>
struct SwapRuns {
  static constexpr int source(int i) { return i ^ kRun; }
};

// Transposes 4 × 4 blocks in place, then swaps ever larger blocks across the diagonal.
template <int kRun = 1>
BATON_INLINE void transpose(Floats (&rows)[kLanes]) {
  if constexpr (kRun == 1) {
    BATON_UNROLL
    for (int i = 0; i < kLanes; i += 4) {
      Floats* r = rows + i;
      const Floats a = shuffle<Zip<0>>(r[0], r[2]), b = shuffle<Zip<0>>(r[1], r[3]);
      const Floats c = shuffle<Zip<1>>(r[0], r[2]), d = shuffle<Zip<1>>(r[1], r[3]);
      r[0] = shuffle<Zip<0>>(a, b), r[1] = shuffle<Zip<1>>(a, b);
      r[2] = shuffle<Zip<0>>(c, d), r[3] = shuffle<Zip<1>>(c, d);
    }
    transpose<4>(rows);
  } else if constexpr (kRun < kLanes) {
    BATON_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & kRun) continue;
      const Floats a = rows[i], b = rows[i + kRun];
      rows[i] = shuffle<Runs<kRun, 0>>(a, b);
      rows[i + kRun] = shuffle<Runs<kRun, 1>>(a, b);
    }
    transpose<2 * kRun>(rows);
  }
}

template <int kRun = kLanes / 2>
BATON_INLINE float sum_of_lanes(Floats x) {
  x += shuffle<SwapRuns<kRun>>(x, x);
  if constexpr (kRun > 1) return sum_of_lanes<kRun / 2>(x);
  return x[0];
}

template <int kRun = kLanes / 2>
BATON_INLINE float max_of_lanes(Floats x) {
  x = max(x, shuffle<SwapRuns<kRun>>(x, x));
  if constexpr (kRun > 1) return max_of_lanes<kRun / 2>(x);
  return x[0];
}

// Skips NaN.
BATON_INLINE float highest(const float* values, Index count) {
  Floats even = splat(-INFINITY), odd = even;
  Index i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even = max(load(values + i), even);
    odd = max(load(values + i + kLanes), odd);
  }
  for (; i < count; i += kLanes) even = max(load(values + i, count - i, -INFINITY), even);
  return max_of_lanes(max(even, odd));
}

// For x ≤ 88, to a relative 3e-7. It is 0 below −87.7, and 1 at 0.
BATON_INLINE Floats exp(Floats x) {
  // x = n·ln 2 + r. Adding the constant rounds n, and leaves its biased value in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = float(M_LN2 - kLn2High);
  x = max(splat(-88), x);
  const Floats biased = fma(x, splat(float(M_LOG2E)), splat(kRounder));
  const Floats n = biased - kRounder;
  const Floats r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  Floats series = splat(1.0f / 720);
  BATON_UNROLL
  for (float coefficient : kTaylor) series = fma(series, r, splat(coefficient));
  return series * Floats(Words(biased) << 23);
}

BATON_INLINE Floats silu(Floats x) { return x / (1.0f + exp(min(splat(88), -x))); }

}  // namespace baton::BATON_ISA
