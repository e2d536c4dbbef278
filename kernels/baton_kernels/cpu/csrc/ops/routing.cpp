// The routers. Their rows are short, so they are scalar code that every instruction set shares.
#include <cmath>
#include <numeric>

#include "ops/ops.h"
#include "top.h"

namespace baton {
namespace {

constexpr Index kCostPerExpert = 32;  // as values of a vectorised op

Routes empty_routes(Context& context, const View<float>& logits, Index count) {
  require(count > 0 && count <= logits.shape[1], "count must be from 1 to ", logits.shape[1],
          ", not ", count);
  return {context.result<std::int32_t>({logits.shape[0], count}),
          context.result<float>({logits.shape[0], count})};
}

float sum_of_best_two(const float* scores, Index size) {
  float best = -INFINITY, second = -INFINITY;
  for (const float score : std::span(scores, size)) {
    second = std::max(second, std::min(best, score));
    best = std::max(best, score);
  }
  return best + second;
}

// As torch has it, softplus is the identity above 20.
float root_softplus(float x) { return std::sqrt(x > 20 ? x : std::log1p(std::exp(x))); }

// Turns the chosen experts' scores into their weights.
void weigh(std::span<float> scores, bool normalise, float scale) {
  const float total = std::accumulate(scores.begin(), scores.end(), 0.0f);
  const float divisor = normalise ? total + 1e-20f : 1;
  for (float& score : scores) score = score / divisor * scale;
}

void route_token(const float* logits, const float* bias, Index experts, const GroupedRouter& router,
                 std::int32_t* chosen, float* weights, Scratch& scratch) {
  float* scores = scratch.scores.as<float>(2 * experts + router.groups);
  float *biased = scores + experts, *group_scores = biased + experts;
  for (Index e = 0; e < experts; ++e) {
    scores[e] = 1 / (1 + std::exp(-logits[e]));
    biased[e] = scores[e] + bias[e];
  }
  const Index size = experts / router.groups;
  for (Index group = 0; group < router.groups; ++group) {
    group_scores[group] = sum_of_best_two(biased + group * size, size);
  }
  auto* ranking = scratch.selection.as<std::int32_t>(router.groups);
  rank_top(group_scores, router.groups, router.groups, ranking);
  for (Index place = router.kept_groups; place < router.groups; ++place) {
    std::fill_n(biased + ranking[place] * size, size, -INFINITY);
  }
  rank_top(biased, experts, router.count, chosen);
  for (Index i = 0; i < router.count; ++i) weights[i] = scores[chosen[i]];
  weigh({weights, weights + router.count}, router.normalise, router.scale);
}

}  // namespace

Routes route_softmax(Context& context, const Tensor& logits, Index count) {
  const auto rows = logits.view<float>({kAny, kAny});
  Routes routes = empty_routes(context, rows, count);
  context.for_rows(rows.shape[0], rows.shape[1] * kCostPerExpert, [&](Index token, Scratch&) {
    const float* row = rows.row(token);
    std::int32_t* chosen = std::get<0>(routes).row(token);
    float* weights = std::get<1>(routes).row(token);
    rank_top(row, rows.shape[1], count, chosen);
    float total = 0;
    for (Index i = 0; i < count; ++i) total += weights[i] = std::exp(row[chosen[i]] - row[*chosen]);
    for (Index i = 0; i < count; ++i) weights[i] /= total;
  });
  return routes;
}

Routes route_grouped(Context& context, const Tensor& logits, const Tensor& bias,
                     const GroupedRouter& router) {
  const auto rows = logits.view<float>({kAny, kAny});
  const Index experts = rows.shape[1];
  const float* biases = bias.view<float>({experts}).data;
  require(router.groups > 0 && experts % router.groups == 0 && experts / router.groups >= 2,
          experts, " experts do not make ", router.groups, " equal groups of at least two");
  require(router.kept_groups > 0, "kept_groups must be positive, not ", router.kept_groups);
  Routes routes = empty_routes(context, rows, router.count);
  context.for_rows(rows.shape[0], experts * kCostPerExpert, [&](Index token, Scratch& scratch) {
    route_token(rows.row(token), biases, experts, router, std::get<0>(routes).row(token),
                std::get<1>(routes).row(token), scratch);
  });
  return routes;
}

Routes route_softplus(Context& context, const Tensor& logits, const Tensor& bias, Index count,
                      float scale) {
  const auto rows = logits.view<float>({kAny, kAny});
  const Index experts = rows.shape[1];
  const float* biases = bias.view<float>({experts}).data;
  Routes routes = empty_routes(context, rows, count);
  context.for_rows(rows.shape[0], experts * kCostPerExpert, [&](Index token, Scratch& scratch) {
    const float* row = rows.row(token);
    std::int32_t* chosen = std::get<0>(routes).row(token);
    float* weights = std::get<1>(routes).row(token);
    float* biased = scratch.scores.as<float>(experts);
    for (Index e = 0; e < experts; ++e) biased[e] = root_softplus(row[e]) + biases[e];
    rank_top(biased, experts, count, chosen);
    for (Index i = 0; i < count; ++i) weights[i] = root_softplus(row[chosen[i]]);
    weigh({weights, weights + count}, true, scale);
  });
  return routes;
}

Routes route_hashed(Context& context, const Tensor& logits, const Tensor& table,
                    const Tensor& tokens, float scale) {
  const auto rows = logits.view<float>({kAny, kAny});
  const auto experts_of = table.view<std::int32_t>({kAny, kAny});
  const auto ids = tokens.list<std::int32_t>(rows.shape[0]);
  check_indices(ids, experts_of.shape[0], "tokens");
  const Index count = experts_of.shape[1];
  Routes routes = empty_routes(context, rows, count);
  context.for_rows(rows.shape[0], count * kCostPerExpert, [&](Index token, Scratch&) {
    std::int32_t* chosen = std::get<0>(routes).row(token);
    float* weights = std::get<1>(routes).row(token);
    std::copy_n(experts_of.row(ids[token]), count, chosen);
    check_indices({chosen, count, 1}, rows.shape[1], "table");
    for (Index i = 0; i < count; ++i) weights[i] = root_softplus(rows.row(token)[chosen[i]]);
    weigh({weights, weights + count}, true, scale);
  });
  return routes;
}

}  // namespace baton
