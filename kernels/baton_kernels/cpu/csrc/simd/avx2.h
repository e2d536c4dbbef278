// The primitives of portable.h, for AVX2 with FMA and F16C.
#pragma once

#define BATON_ISA avx2
#define BATON_LANES 8
#include "simd/types.h"

namespace baton::avx2 {

using Rounded = float;

constexpr int kTileRows = 6;
constexpr bool kTilesReadFp8 = false;
constexpr int tile_panels(int rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

BATON_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// A tile needs every register. Given the intrinsic, GCC moves the sums about until they spill.
BATON_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  Floats in_register = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(in_register) : "x"(a), "x"(b));
  sum = in_register;
}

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

// Float16, in the layout of float32. Converting it is twice as fast from memory as from a register.
enum class Decoded : std::uint16_t {};

BATON_INLINE void decode_step(const Fp8* step, Decoded* target) {
  const __m256i pairs = read<__m256i>(step), mask = _mm256_set1_epi16(kFp8InHalf);
  write(target, _mm256_srai_epi16(_mm256_slli_epi16(pairs, 8), 1) & mask);
  write(target + kPanelWidth, _mm256_srai_epi16(pairs, 1) & mask);
}

template <int kWhich>
BATON_INLINE Across<Floats> load_step(const Decoded* step) {
  const Decoded* inputs = step + kWhich * kPanelWidth;
  return {_mm256_cvtph_ps(read<__m128i>(inputs)), _mm256_cvtph_ps(read<__m128i>(inputs + kLanes))};
}

BATON_INLINE Floats load(const Half* source) { return _mm256_cvtph_ps(read<__m128i>(source)); }

BATON_INLINE Words extend(const std::uint8_t* source) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<long long>(source))));
}

BATON_INLINE Words fp4_levels(Words codes) {
  const __m256i table = _mm256_broadcastsi128_si256(read<__m128i>(kFp4Levels));
  return Words(_mm256_shuffle_epi8(table, __m256i(codes)));
}

constexpr int kIntegerRows = 5;

// In assembly, or the compiler would reorder the additions, and spill their terms.
BATON_INLINE void add_byte_products(Words& sum, Words weights, Words inputs) {
  Words in_register = sum, products;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
               : "+x"(in_register), "=&x"(products)
               : "x"(weights), "x"(inputs));
  sum = in_register;
}

BATON_INLINE void add_half_products(Words& sum, Words weights, Words inputs) {
  Words in_register = sum, products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+x"(in_register), "=&x"(products)
               : "x"(weights), "x"(inputs));
  sum = in_register;
}

BATON_INLINE Ints total_of_byte_products(Words sum) {
  return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
}

}  // namespace baton::avx2
