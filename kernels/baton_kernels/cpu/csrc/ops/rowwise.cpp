// Sums, norms, RoPE, and writing to the cache.
#include "ops/ops.h"

namespace baton {
namespace {

// Returns normalise(row, out).
auto checked_norm(const Kernels& kernels, const Norm& norm, Index width) {
  const float* weight = norm.weight.view<float>({width}).data;
  const float* bias = norm.bias ? norm.bias->view<float>({width}).data : nullptr;
  return [=, &kernels, eps = norm.eps](const float* row, float* out) {
    if (bias) return kernels.layer_norm(row, weight, bias, eps, width, out);
    kernels.rms_norm(row, weight, eps, width, out);
  };
}

// Returns rotate(token, row).
auto checked_rotation(const Kernels& kernels, const Rotation& rotation, Index tokens, Index width) {
  const auto positions = rotation.positions.list<std::int32_t>(tokens);
  const Angles angles(rotation.table, width);
  check_indices(positions, angles.positions(), "positions");
  return [=, &kernels, interleaved = rotation.interleaved](Index token, float* row) {
    kernels.rotate(row, angles.at(positions[token]), angles.pairs(), interleaved);
  };
}

}  // namespace

Array<float> scale(Context& context, const Tensor& x, float factor) {
  const auto input = x.view<float>({kAny, kAny});
  const Index tokens = input.shape[0], width = input.shape[1];
  auto out = context.result<float>({tokens, width});
  context.for_rows(tokens, width, [&](Index token, Scratch&) {
    std::transform(input.row(token), input.row(token) + width, out.row(token),
                   [factor](float value) { return value * factor; });
  });
  return out;
}

Array<float> add(Context& context, const Tensor& x, const Tensor& y, float factor) {
  const auto first = x.view<float>({kAny, kAny});
  const Index tokens = first.shape[0], width = first.shape[1];
  const auto second = y.view<float>({tokens, width});
  auto out = context.result<float>({tokens, width});
  context.for_rows(tokens, width, [&](Index token, Scratch&) {
    std::transform(first.row(token), first.row(token) + width, second.row(token), out.row(token),
                   [factor](float a, float b) { return a + b * factor; });
  });
  return out;
}

Array<float> rms_norm(Context& context, const Tensor& x, const Tensor& weight, float eps) {
  const auto input = x.view<float>({kAny, kAny});
  const Index tokens = input.shape[0], width = input.shape[1];
  const auto apply = checked_norm(context.kernels, {weight, std::nullopt, eps}, width);
  auto out = context.result<float>({tokens, width});
  context.for_rows(tokens, width,
                   [&](Index token, Scratch&) { apply(input.row(token), out.row(token)); });
  return out;
}

void rotate(Context& context, const Tensor& x, const Rotation& rotation) {
  const auto values = x.view<float>({kAny, kAny, kAny});
  const Index tokens = values.shape[0], heads = values.shape[1], width = values.shape[2];
  const auto apply = checked_rotation(context.kernels, rotation, tokens, width);
  context.for_rows(tokens, heads * width, [&](Index token, Scratch&) {
    for (Index head = 0; head < heads; ++head) apply(token, values.row(token, head));
  });
}

void write_cache(Context& context, const Paged& cache, const Tensor& slots, const Tensor& x,
                 const std::optional<Norm>& norm, const std::optional<Rotation>& rotation) {
  const Kernels& kernels = context.kernels;
  const auto values = x.view<float>({kAny, cache.heads, cache.width});
  const auto where = slots.list<std::int32_t>(values.shape[0]);
  check_indices(where, cache.pages * cache.page_size, "slots");
  const auto normalise =
      norm ? std::optional(checked_norm(kernels, *norm, cache.width)) : std::nullopt;
  const auto rotate =
      rotation ? std::optional(checked_rotation(kernels, *rotation, where.size, cache.width))
               : std::nullopt;

  context.for_rows(where.size, cache.heads * cache.width, [&](Index token, Scratch& scratch) {
    float* row = scratch.operands.as<float>(cache.width);
    for (Index head = 0; head < cache.heads; ++head) {
      std::copy_n(values.row(token, head), cache.width, row);
      if (normalise) (*normalise)(row, row);
      if (rotate) (*rotate)(token, row);
      kernels.store(row, cache, cache.row_of_slot(where[token], head));
    }
  });
}

}  // namespace baton
