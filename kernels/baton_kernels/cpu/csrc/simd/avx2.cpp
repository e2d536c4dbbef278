#ifdef __x86_64__
#include <immintrin.h>

#include "simd/prelude.h"

BATON_BEGIN_TARGET("avx2,fma,f16c")
#include "simd/avx2.h"

#include "simd/instruction_set.h"
BATON_END_TARGET
#endif
