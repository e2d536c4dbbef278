// Hyper-connections, which widen the residual to n streams.
#include <cmath>

#include "ops/ops.h"

namespace baton {
namespace {

constexpr Index kTaskTokens = 16;  // they share rows of `fn` while those are in cache
constexpr Index kTaskGates = 4;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Divides each of n lines by its sum. Lines are `across` apart, and their values `along`.
void normalise_lines(float* matrix, Index n, Index across, Index along, float eps) {
  for (float* line = matrix; line != matrix + n * across; line += across) {
    float sum = 0;
    for (Index i = 0; i < n; ++i) sum += line[i * along];
    for (Index i = 0; i < n; ++i) line[i * along] /= sum + eps;
  }
}

// Turns logits [n, n] into a matrix whose rows and columns each sum to nearly 1.
void sinkhorn(float* comb, Index n, const HyperWeights& hyper) {
  for (float* row = comb; row != comb + n * n; row += n) {
    const float highest = *std::max_element(row, row + n);
    for (Index i = 0; i < n; ++i) row[i] = std::exp(row[i] - highest);
  }
  normalise_lines(comb, n, n, 1, 0);
  for (Index i = 0; i < n * n; ++i) comb[i] += hyper.eps;
  normalise_lines(comb, n, 1, n, hyper.eps);
  for (Index iteration = 1; iteration < hyper.iterations; ++iteration) {
    normalise_lines(comb, n, n, 1, hyper.eps);
    normalise_lines(comb, n, 1, n, hyper.eps);
  }
}

// Each token's flattened streams times each row of `fn`: [tokens, rows].
float* project(Context& context, const View<float>& streams, const View<float>& fn) {
  const Index tokens = streams.shape[0], hidden = streams.shape[2], gates = fn.shape[0];
  float* products = context.shared[0].as<float>(tokens * gates);
  const Index gate_parts = ceil_div(gates, kTaskGates);
  context.for_tasks(ceil_div(tokens, kTaskTokens) * gate_parts, [&](Index task, Scratch&) {
    const Index first = task / gate_parts * kTaskTokens, gate = task % gate_parts * kTaskGates;
    const std::size_t count = std::min(kTaskGates, gates - gate);
    for (Index token = first; token < std::min(first + kTaskTokens, tokens); ++token) {
      float sums[kTaskGates] = {};
      for (Index i = 0; i < streams.shape[1]; ++i) {
        context.kernels.add_dots(streams.row(token, i), fn.row(gate) + i * hidden, fn.strides[0],
                                 hidden, {sums, count});
      }
      std::copy_n(sums, count, products + token * gates + gate);
    }
  });
  return products;
}

// A token's streams, with room for one more row after them.
float** rows_of(const View<float>& streams, Index token, Scratch& scratch) {
  float** rows = scratch.selection.as<float*>(streams.shape[1] + 1);
  for (Index i = 0; i < streams.shape[1]; ++i) rows[i] = streams.row(token, i);
  return rows;
}

}  // namespace

Array<float> update_streams(Context& context, const Tensor& streams, const Tensor& update,
                            const Tensor& mixing) {
  const auto input = streams.view<float>({kAny, kAny, kAny});
  const Index tokens = input.shape[0], n = input.shape[1], hidden = input.shape[2];
  const auto updates = update.view<float>({tokens, hidden});
  const auto gates = mixing.view<float>({tokens, n + n * n});
  auto out = context.result<float>({tokens, n, hidden});
  context.for_rows(tokens, n * n * hidden, [&](Index token, Scratch& scratch) {
    float** terms = rows_of(input, token, scratch);
    terms[n] = updates.row(token);
    const float *post = gates.row(token), *comb = post + n;
    float* weights = scratch.scores.as<float>(n + 1);
    for (Index j = 0; j < n; ++j) {
      for (Index i = 0; i < n; ++i) weights[i] = comb[i * n + j];
      weights[n] = post[j];
      context.kernels.sum_to_float({terms, terms + n + 1}, weights, hidden, out.row(token, j));
    }
  });
  return out;
}

MergedStreams merge_streams(Context& context, const Tensor& streams, const HyperWeights& hyper,
                            const Tensor& weight, float eps) {
  const auto input = streams.view<float>({kAny, kAny, kAny});
  const Index tokens = input.shape[0], n = input.shape[1], hidden = input.shape[2];
  const auto fn = hyper.fn.view<float>({kAny, n * hidden});
  const Index gates = fn.shape[0];
  require(gates == n || gates == n * (n + 2), "fn must have ", n, " or ", n * (n + 2),
          " rows, not ", gates);
  const auto scale = hyper.scale.list<float>(gates), base = hyper.base.list<float>(gates);
  const float* gains = weight.view<float>({hidden}).data;
  MergedStreams merged{context.result<float>({tokens, gates - n}),
                       context.result<float>({tokens, hidden})};

  const Kernels& kernels = context.kernels;
  float* products = project(context, input, fn);
  context.for_rows(tokens, n * hidden, [&](Index token, Scratch& scratch) {
    float** rows = rows_of(input, token, scratch);
    float squares = 0;
    for (Index i = 0; i < n; ++i) kernels.add_dots(rows[i], rows[i], 0, hidden, {&squares, 1});
    const float factor = 1 / std::sqrt(squares / (n * hidden) + eps);
    float* logits = products + token * gates;
    for (Index i = 0; i < gates; ++i) logits[i] = logits[i] * factor * scale[i] + base[i];

    float *pre = logits, *x = std::get<1>(merged).row(token);
    for (Index i = 0; i < n; ++i) pre[i] = sigmoid(logits[i]) + hyper.eps;
    kernels.sum_to_float({rows, rows + n}, pre, hidden, x);
    kernels.rms_norm(x, gains, eps, hidden, x);
    if (gates == n) return;

    float *post = std::get<0>(merged).row(token), *comb = post + n;
    for (Index i = 0; i < n; ++i) post[i] = 2 * sigmoid(logits[n + i]);
    std::copy_n(logits + 2 * n, n * n, comb);
    sinkhorn(comb, n, hyper);
  });
  return merged;
}

}  // namespace baton
