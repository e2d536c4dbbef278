#ifdef __x86_64__
#ifndef __clang__
// GCC 12 reports the vectors that its own AVX-512 header leaves undefined on purpose.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "simd/prelude.h"

BATON_BEGIN_TARGET(
    "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16,avx512vnni")
#include "simd/avx512.h"

#include "simd/instruction_set.h"
BATON_END_TARGET
#endif
