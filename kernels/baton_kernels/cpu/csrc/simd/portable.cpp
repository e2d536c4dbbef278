#include "simd/prelude.h"

#include "simd/portable.h"

#include "simd/instruction_set.h"
