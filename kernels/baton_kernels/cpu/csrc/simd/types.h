// The vector types. Arithmetic, comparisons and ?: on them are the compiler's own.
#pragma once

namespace baton::BATON_ISA {

constexpr int kLanes = BATON_LANES;
constexpr int kPanelWidth = 2 * kLanes;
constexpr int kStepSize = 2 * kPanelWidth;   // values in one step of a panel; see Matrix
constexpr bool kFewRegisters = kLanes < 16;  // 16 for vectors, where AVX-512 has 32

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

// FP4's levels, doubled and raised by kFp4Zero, so that they are unsigned integers.
constexpr int kFp4Zero = 12;
alignas(16) constexpr std::uint8_t kFp4Levels[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                   12, 11, 10, 9,  8,  6,  4,  0};

// One value for each row of a panel.
template <class Vector>
struct Across {
  Vector low, high;
};

template <class Vector>
BATON_INLINE Vector read(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
BATON_INLINE void write(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

BATON_INLINE Floats splat(float value) { return value - Floats{}; }

// Makes the compiler forget what it knows of a value. It then computes addresses and repeats
// loads, which is nearly free, where it would have kept them in registers that a tile needs.
template <class T>
BATON_INLINE T forget(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// To nearest, ties to even. The bf16 is in the low half of each word.
BATON_INLINE Words round_to_bf16(Floats x) {
  const Words bits = Words(x);
  return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : Words{} + 0x7FC0;
}

}  // namespace baton::BATON_ISA
