// The primitives of portable.h, for AVX-512 without bf16 instructions.
#pragma once

#define BATON_ISA avx512f
#include "simd/avx512_common.h"

namespace baton::avx512f {

using Rounded = float;

// Widening a weight takes a slot from the multiplications, so as many rows as possible share it.
constexpr int kTileRows = 12;
constexpr bool kTilesReadFp8 = true;

// In assembly for the reason in avx2.h.
BATON_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  Floats in_register = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(in_register) : "v"(a), "v"(b));
  sum = in_register;
}

BATON_INLINE void store(Bf16* target, Floats x) {
  write(target, __builtin_convertvector(round_to_bf16(x), Halves));
}

// Converting costs little enough beside the wait for memory, so a single pass reads FP8 directly.
template <int kWhich>
BATON_INLINE Across<Floats> load_step(const Fp8* step) {
  const __m512i pairs = read<__m512i>(step);
  const __m512i codes = kWhich == 0 ? _mm512_slli_epi16(pairs, 8) : pairs;
  const __m512i halves = _mm512_srai_epi16(codes, 1) & _mm512_set1_epi16(kFp8InHalf);
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(halves)),
          _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1))};
}

using Decoded = float;

BATON_INLINE void decode_step(const Fp8* step, Decoded* target) {
  const auto first = load_step<0>(step), second = load_step<1>(step);
  write(target, first.low), write(target + kLanes, first.high);
  write(target + kPanelWidth, second.low), write(target + kPanelWidth + kLanes, second.high);
}

// In assembly, or the compiler would reorder the additions, and spill their terms.
BATON_INLINE void add_byte_products(Words& sum, Words weights, Words inputs) {
  Words in_register = sum, products;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
               : "+v"(in_register), "=&v"(products)
               : "v"(weights), "v"(inputs));
  sum = in_register;
}

BATON_INLINE void add_half_products(Words& sum, Words weights, Words inputs) {
  Words in_register = sum, products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+v"(in_register), "=&v"(products)
               : "v"(weights), "v"(inputs));
  sum = in_register;
}

BATON_INLINE Ints total_of_byte_products(Words sum) {
  return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1)));
}

}  // namespace baton::avx512f
