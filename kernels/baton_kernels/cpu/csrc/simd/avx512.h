// The primitives of portable.h, for AVX-512 with BF16, VBMI and VNNI, and two more for bf16.
#pragma once

#define BATON_ISA avx512
#include "simd/avx512_common.h"

namespace baton::avx512 {

using Rounded = Bf16;

// Six rows by two panels is 24 sums: twice what Zen 5's two pipes need, at ten loads a step.
constexpr int kTileRows = 6;
constexpr bool kTilesReadFp8 = false;

BATON_INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }

// Adds both products of each lane's bf16 pairs. Subnormal values count as zero.
BATON_INLINE void accumulate(Floats& sum, Words a, Words b) {
  sum = _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

BATON_INLINE void store(Bf16* target, Floats x) { write(target, _mm512_cvtneps_pbh(x)); }

// The two bytes of the bf16 for each FP8 code without its sign.
struct alignas(64) Fp8Table {
  std::uint8_t low[128], high[128];
};

constexpr Fp8Table kFp8Table = [] {
  Fp8Table table{};
  for (int code = 0; code < 128; ++code) {
    const int exponent = code / 8, mantissa = code % 8;
    const float value = (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) * 0x1p-9f;
    const auto bits = std::bit_cast<std::uint32_t>(value / kFp8Unit);
    table.low[code] = std::uint8_t(bits >> 16);
    table.high[code] = std::uint8_t(bits >> 24);
  }
  return table;
}();

// Indexes by the low seven bits of each byte.
BATON_INLINE __m512i look_up(const std::uint8_t* table, __m512i codes) {
  return _mm512_permutex2var_epi8(read<__m512i>(table), codes, read<__m512i>(table + 64));
}

// A step as bf16 pairs.
BATON_INLINE Across<Words> load_pairs(const Fp8* step) {
  // Unpacking works within 128-bit lanes, so each gets eight bytes from either half of the step.
  const __m512i codes =
      _mm512_permutexvar_epi64(_mm512_set_epi64(7, 3, 6, 2, 5, 1, 4, 0), read<__m512i>(step));
  const __m512i low = look_up(kFp8Table.low, codes);
  const __m512i high = look_up(kFp8Table.high, codes) | __m512i(Words(codes) & 0x80808080);
  return {Words(_mm512_unpacklo_epi8(low, high)), Words(_mm512_unpackhi_epi8(low, high))};
}

using Decoded = Bf16;

BATON_INLINE void decode_step(const Fp8* step, Decoded* target) {
  const Across<Words> pairs = load_pairs(step);
  write(target, pairs.low);
  write(target + kPanelWidth, pairs.high);
}

BATON_INLINE void add_byte_products(Words& sum, Words weights, Words inputs) {
  sum = Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(inputs)));
}

BATON_INLINE Ints total_of_byte_products(Words sum) { return Ints(sum); }

BATON_INLINE void add_half_products(Words& sum, Words weights, Words inputs) {
  sum = Words(_mm512_dpwssd_epi32(__m512i(sum), __m512i(weights), __m512i(inputs)));
}

}  // namespace baton::avx512
