// The primitives that avx512f.h and avx512.h share.
#pragma once

#define BATON_LANES 16
#include "simd/types.h"

namespace baton::BATON_ISA {

// At most 24 sums. A lone row spans more panels than its sums need, since each panel is a stream
// for the hardware prefetcher, and an Intel core needs about eight to reach its bandwidth.
constexpr int tile_panels(int rows) {
  return rows == 1 ? 8 : rows <= 3 ? 4 : rows == 4 ? 3 : rows <= 6 ? 2 : 1;
}

BATON_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
BATON_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
BATON_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
BATON_INLINE bool any(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)) != 0; }

BATON_INLINE Words extend(const Bf16* source) {
  return Words(_mm512_cvtepu16_epi32(read<__m256i>(source)));
}

// As in avx2.h, FP8 is read through float16.
constexpr float kFp8Unit = 256;
constexpr short kFp8InHalf = short(0xBF80);

BATON_INLINE Floats load(const Fp8* source) {
  const __m256i codes = _mm256_cvtepi8_epi16(read<__m128i>(source));
  return _mm512_cvtph_ps(_mm256_slli_epi16(codes, 7) & _mm256_set1_epi16(kFp8InHalf));
}

BATON_INLINE Floats load(const Half* source) { return _mm512_cvtph_ps(read<__m256i>(source)); }

BATON_INLINE Words extend(const std::uint8_t* source) {
  return Words(_mm512_cvtepu8_epi32(read<__m128i>(source)));
}

BATON_INLINE Words fp4_levels(Words codes) {
  const __m512i table = _mm512_broadcast_i32x4(read<__m128i>(kFp4Levels));
  return Words(_mm512_shuffle_epi8(table, __m512i(codes)));
}

constexpr int kIntegerRows = 6;

}  // namespace baton::BATON_ISA
