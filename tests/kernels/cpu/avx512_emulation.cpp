// The AVX-512 kernels, compiled against SIMDe so that any processor can run them.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include "simd/prelude.h"

// What SIMDe 0.7 lacks or simplifies, from the pseudocode in Intel's manual.
namespace emulated {

template <class Lane, class Vector>
auto lanes(Vector vector) {
  return std::bit_cast<std::array<Lane, sizeof(Vector) / sizeof(Lane)>>(vector);
}

template <class Lane, class Vector>
Vector flush_subnormals(Vector vector) {
  constexpr int kShift = 8 * sizeof(Lane) - 16;
  auto values = lanes<Lane>(vector);
  for (Lane& value : values) value &= value >> kShift & 0x7F80 ? ~Lane{} : 0x8000u << kShift;
  return std::bit_cast<Vector>(values);
}

// Two fused steps, the odd elements first, with subnormal inputs and results taken as zero.
[[gnu::noinline]] simde__m512 dpbf16_ps(simde__m512 sum, simde__m512bh a, simde__m512bh b) {
  const auto left = lanes<std::uint32_t>(flush_subnormals<std::uint16_t>(a));
  const auto right = lanes<std::uint32_t>(flush_subnormals<std::uint16_t>(b));
  for (const int shift : {0, 16}) {
    auto sums = lanes<float>(flush_subnormals<std::uint32_t>(sum));
    for (int i = 0; i < 16; ++i) {
      sums[i] = std::fma(std::bit_cast<float>(left[i] << shift & 0xFFFF0000),
                         std::bit_cast<float>(right[i] << shift & 0xFFFF0000), sums[i]);
    }
    sum = std::bit_cast<simde__m512>(sums);
  }
  return flush_subnormals<std::uint32_t>(sum);
}

std::array<std::uint16_t, 16> cvtneps_pbh(simde__m512 x) {
  std::array<std::uint16_t, 16> out;
  std::ranges::transform(lanes<std::uint32_t>(flush_subnormals<std::uint32_t>(x)), out.begin(),
                         [](std::uint32_t bits) {
                           const bool nan = (bits & 0x7FFFFFFF) > 0x7F800000;
                           return nan ? bits >> 16 | 0x40
                                      : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
                         });
  return out;
}

simde__m512i cvtepu16_epi32(simde__m256i x) {
  const auto halves = lanes<simde__m128i>(x);
  return std::bit_cast<simde__m512i>(
      std::array{simde_mm256_cvtepu16_epi32(halves[0]), simde_mm256_cvtepu16_epi32(halves[1])});
}

simde__m512i cvtepu8_epi32(simde__m128i x) {
  std::array<std::uint32_t, 16> out;
  std::ranges::copy(lanes<std::uint8_t>(x), out.begin());
  return std::bit_cast<simde__m512i>(out);
}

simde__m512 cvtph_ps(simde__m256i x) {
  const auto halves = lanes<simde__m128i>(x);
  return std::bit_cast<simde__m512>(
      std::array{simde_mm256_cvtph_ps(halves[0]), simde_mm256_cvtph_ps(halves[1])});
}

}  // namespace emulated

#undef _mm512_dpbf16_ps
#undef _mm512_cvtneps_pbh
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtph_ps
#define _mm512_dpbf16_ps emulated::dpbf16_ps
#define _mm512_cvtneps_pbh emulated::cvtneps_pbh
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define __m512bh simde__m512bh

#include "simd/avx512.h"

#include "simd/instruction_set.h"

extern "C" [[gnu::visibility("default")]] const void* instruction_set() {
  return &baton::avx512::kInstructionSet;
}
