// Everything that the files in this folder use from outside it.
//
// The folder is compiled once for each instruction set, into the namespace BATON_ISA. The set is
// switched on by a pragma *after* this header, not by a compiler flag. Shared inline functions are
// therefore baseline code in every object file, and it cannot matter which copy the linker keeps.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels.h"
#include "top.h"

#define BATON_PRAGMA(text) _Pragma(#text)
#define BATON_UNROLL BATON_PRAGMA(GCC unroll 16)
#define BATON_INLINE [[gnu::always_inline]] inline

#ifdef __clang__
#define BATON_BEGIN_TARGET(features) \
  BATON_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define BATON_END_TARGET BATON_PRAGMA(clang attribute pop)
#else
#define BATON_BEGIN_TARGET(features) \
  BATON_PRAGMA(GCC push_options) BATON_PRAGMA(GCC target(features))
#define BATON_END_TARGET BATON_PRAGMA(GCC pop_options)
#endif
