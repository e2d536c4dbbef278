// Builds every kernel on the primitives that were included before this.
#pragma once

// Each uses those above it.
// clang-format off
#include "simd/vector.h"
#include "simd/panels.h"
#include "simd/tile.h"
#include "simd/codes.h"
#include "simd/integer_products.h"
#include "simd/products.h"
#include "simd/rowwise.h"
#include "simd/pooling.h"
#include "simd/key_block.h"
#include "simd/attention.h"
#include "simd/indexer.h"
#include "simd/sampling.h"
// clang-format on

namespace baton::BATON_ISA {

template <class Operand>
constexpr Kernels kKernels{
    .panel_width = kPanelWidth,
    .pack = pack,
    .dequantise = dequantise,
    .multiply = multiply_product<Operand>,
    .task_panels = task_panels,
    .sum_to_float = sum_terms<float>,
    .sum_to_double = sum_terms<double>,
    .add_dots = add_dots,
    .pool = pool,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .rotate = rotate,
    .rotate_back = rotate_back,
    .store = store_row,
    .attend = attend<Operand>,
    .score_keys = score_keys<Operand>,
    .sample = sample,
    .softmax_normaliser = softmax_normaliser,
};

constinit const InstructionSet kInstructionSet{kKernels<float>, kKernels<Rounded>};

}  // namespace baton::BATON_ISA
