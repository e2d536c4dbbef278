// The primitives of portable.h, for AVX2 with FMA and F16C.
#pragma once

#define BATON_ISA avx2
#define BATON_LANES 8
#include "simd/types.h"

namespace baton::avx2 {

using Rounded = float;

constexpr int tile_panels(int rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

BATON_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
BATON_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
BATON_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
BATON_INLINE bool any(Ints mask) { return _mm256_movemask_ps(Floats(mask)) != 0; }

BATON_INLINE Words extend(const Bf16* source) {
  return Words(_mm256_cvtepu16_epi32(read<__m128i>(source)));
}

BATON_INLINE void store(Bf16* target, Floats x) {
  const __m256i words = __m256i(round_to_bf16(x));
  write(target,
        _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

// With a zero inserted after its sign, an FP8 code is the float16 for 2⁻⁸ of its value, subnormal
// or not.
constexpr float kFp8Unit = 256;
constexpr short kFp8InHalf = short(0xBF80);

BATON_INLINE Floats load(const Fp8* source) {
  const __m128i codes = _mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<long long>(source)));
  return _mm256_cvtph_ps(_mm_slli_epi16(codes, 7) & _mm_set1_epi16(kFp8InHalf));
}

template <int kWhich>
BATON_INLINE Across<Floats> load_step(const Fp8* step) {
  const __m256i pairs = read<__m256i>(step);
  const __m256i codes = kWhich == 0 ? _mm256_slli_epi16(pairs, 8) : pairs;
  const __m256i halves = _mm256_srai_epi16(codes, 1) & _mm256_set1_epi16(kFp8InHalf);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}

}  // namespace baton::avx2
