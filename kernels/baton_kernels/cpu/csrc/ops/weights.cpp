// Packing weights, and reading their rows back.
#include <bit>

#include "ops/ops.h"

namespace baton {
namespace {

void pack_scales(const View<float>& scales, const Matrix& target, Index matrix, Index panel) {
  float* out = target.panel_scales(matrix, panel);
  for (Index i = 0; i < target.panel_width; ++i) {
    const float* row = scales.row(matrix, std::min(panel * target.panel_width + i, target.out - 1));
    for (Index block = 0; block < target.blocks; ++block) {
      out[block * target.panel_width + i] = row[block];
    }
  }
}

}  // namespace

void pack(Context& context, const Tensor& weight, const std::optional<Tensor>& scales,
          const Matrix& target) {
  const Index width = target.code == Code::none ? target.in : 4 * target.steps;
  weight.check(target.dtype, {target.count, target.out, width});
  weight.check_dense_rows();
  require(scales.has_value() == (target.scales != nullptr), "only FP8 weights have scales");
  View<float> row_scales;
  if (scales) row_scales = scales->view<float>({target.count, target.out, target.blocks});

  context.for_rows(target.count * target.panels, target.panel_size(), [&](Index i, Scratch& own) {
    const Index matrix = i / target.panels, panel = i % target.panels;
    const Index first = panel * target.panel_width;
    const std::size_t count = std::min(target.panel_width, target.out - first);
    const void** rows = own.operands.as<const void*>(count);
    for (std::size_t row = 0; row < count; ++row) {
      const Index offset = matrix * weight.strides[0] + (first + row) * weight.strides[1];
      rows[row] = static_cast<const char*>(weight.data) + offset * stored_size(weight.dtype);
    }
    context.kernels.pack(target, matrix, panel, {rows, count});
    if (scales) pack_scales(row_scales, target, matrix, panel);
  });
}

Array<float> embed(Context& context, const Matrix& table, const Tensor& tokens) {
  table.check_shape(1, table.out, table.in);
  require(table.dtype != Dtype::float8, "table must not be FP8");
  const auto ids = tokens.list<std::int32_t>(kAny);
  check_indices(ids, table.out, "tokens");
  auto out = context.result<float>({ids.size, table.in});
  const Index width = table.panel_width;
  context.for_rows(ids.size, table.in * width, [&](Index token, Scratch& own) {
    const Index panel = ids[token] / width, lane = ids[token] % width;
    float* row = out.row(token);
    const auto take_lane = [&](const float* source) {
      for (Index k = 0; k < table.in; ++k) row[k] = source[k * width + lane];
    };
    if (table.code != Code::none) {
      float* values = own.panels.as<float>(table.blocks * block_inputs(table.code) * width);
      context.kernels.dequantise(table, 0, panel, values);
      take_lane(values);
    } else if (table.dtype == Dtype::float32) {
      take_lane(table.panel<float>(0, panel));
    } else {
      const Bf16* source = table.panel<Bf16>(0, panel) + 2 * lane;
      for (Index k = 0; k < table.in; ++k) {
        row[k] = std::bit_cast<float>(std::uint32_t(source[(k & ~1) * width + (k & 1)]) << 16);
      }
    }
  });
  return out;
}

}  // namespace baton
