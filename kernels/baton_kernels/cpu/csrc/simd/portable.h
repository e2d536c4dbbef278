// The primitives for any processor, on 128-bit vectors. This file says what each must do.
#pragma once

#define BATON_ISA portable
#define BATON_LANES 4
#include "simd/types.h"

namespace baton::portable {

using Rounded = float;  // what activations become when bf16 precision is enough

constexpr int kTileRows = 6;           // the most in a tile
constexpr bool kTilesReadFp8 = false;  // whether there is a `load_step` for FP8

// How many panels a tile of so many rows spans: enough sums to hide the latency of an addition,
// and no more than the registers hold.
constexpr int tile_panels(int rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

BATON_INLINE Floats fma(Floats a, Floats b, Floats c) {
#ifdef __FP_FAST_FMAF
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

BATON_INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }

// Both give b if either is NaN.
BATON_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
BATON_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

BATON_INLINE bool any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

// Each value in the low half of a word.
BATON_INLINE Words extend(const Bf16* source) {
  return __builtin_convertvector(read<Halves>(source), Words);
}

BATON_INLINE void store(Bf16* target, Floats x) {
  write(target, __builtin_convertvector(round_to_bf16(x), Halves));
}

// FP8 is read in a unit that suits the conversion: the value is what was read times this.
constexpr float kFp8Unit = 1;

// From the low byte of each word. A subnormal code, read as a normal n, is worth 2n − 2⁻⁶, and
// that is less than n for those codes alone.
BATON_INLINE Floats decode_fp8(Words codes) {
  const Floats normal = Floats(((codes & 0x7F) << 20) + (120 << 23));
  return Floats(Words(min(normal, normal + normal - 0x1p-6f)) | (codes & 0x80) << 24);
}

BATON_INLINE Floats load(const Fp8* source) {
  return decode_fp8(__builtin_convertvector(read<Bytes>(source), Words));
}

// Rewrites a step of FP8 weights, exactly, in a type that tiles can read.
using Decoded = float;

BATON_INLINE void decode_step(const Fp8* step, Decoded* target) {
  for (int row = 0; row < kPanelWidth; row += kLanes) {
    const Words pairs = __builtin_convertvector(read<Halves>(step + 2 * row), Words);
    write(target + row, decode_fp8(pairs));
    write(target + kPanelWidth + row, decode_fp8(pairs >> 8));
  }
}

// Finite values only.
BATON_INLINE Floats load(const Half* source) {
  const Words bits = __builtin_convertvector(read<Halves>(source), Words);
  return Floats((bits & 0x7FFF) << 13 | (bits & 0x8000) << 16) * 0x1p112f;
}

BATON_INLINE Words extend(const std::uint8_t* source) {
  return __builtin_convertvector(read<Bytes>(source), Words);
}

// Each byte holds an FP4 code, and becomes its entry of kFp4Levels.
BATON_INLINE Words fp4_levels(Words codes) {
  auto bytes = std::bit_cast<std::array<std::uint8_t, sizeof codes>>(codes);
  for (std::uint8_t& byte : bytes) byte = kFp4Levels[byte];
  return std::bit_cast<Words>(bytes);
}

constexpr int kIntegerRows = 4;  // the most in a tile of integer products

// Adds the four products of each lane's bytes: unsigned weights, and signed inputs. A sum may be
// held in any form that `total_of_byte_products` reads, such as two of 16 bits.
BATON_INLINE void add_byte_products(Words& sum, Words weights, Words inputs) {
  for (int shift = 0; shift < 32; shift += 8) {
    sum += Words(Ints(weights >> shift & 0xFF) * (Ints(inputs << (24 - shift)) >> 24));
  }
}

BATON_INLINE Ints total_of_byte_products(Words sum) { return Ints(sum); }

// Adds the two products of each lane's signed halves.
BATON_INLINE void add_half_products(Words& sum, Words weights, Words inputs) {
  sum += Words((Ints(weights << 16) >> 16) * (Ints(inputs << 16) >> 16));
  sum += Words((Ints(weights) >> 16) * (Ints(inputs) >> 16));
}

}  // namespace baton::portable
