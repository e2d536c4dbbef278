// Every product is a list of rows, grouped by the matrix that multiplies them.
#include <cmath>
#include <numeric>
#include <utility>

#include "ops/ops.h"

namespace baton {
namespace {

// A task's operands stay in the L2 cache while the weights pass by.
Index task_rows(Index width) {
  return 48 * std::clamp<Index>(4096 / std::max<Index>(width, 1), 1, 4);
}

// SwiGLU's other matrix, and the limit on both factors.
struct Gate {
  const Matrix* matrix = nullptr;
  float limit = INFINITY;
};

class Batch {
 public:
  std::vector<const float*> inputs;
  std::vector<float*> outputs;

  explicit Batch(Index rows) : inputs(rows), outputs(rows) {}

  void add_group(Index matrix, Range rows) { groups_.push_back({matrix, rows}); }

  void multiply(Context& context, const Matrix& weight, Gate gate = {}) const {
    require(gate.limit > 0, "limit must be positive, not ", gate.limit);
    for (const Matrix* matrix : {&weight, gate.matrix}) {
      require(!matrix || !context.bfloat16 || matrix->dtype != Dtype::float32,
              "weights packed for float32 cannot be used in bfloat16");
    }
    std::vector<Product> tasks;
    // The threads get equal shares of a lone group, however few tasks that makes.
    const Index shares = groups_.size() == 1 ? context.pool.threads() : 1;
    for (const Group& group : groups_) {
      split(group.rows, task_rows(weight.in), [&](Range rows) {
        const Index wide = context.kernels.task_panels(rows.count);
        const Index parts = rows.count == group.rows.count ? shares : 1;
        for (Index part = 0; part < parts; ++part) {
          const Index end = weight.panels * (part + 1) / parts;
          for (Index first = weight.panels * part / parts; first < end; first += wide) {
            tasks.push_back({&inputs[rows.first], &outputs[rows.first], rows.count, &weight,
                             gate.matrix, gate.limit, group.matrix, first,
                             std::min(wide, end - first), context.bfloat16});
          }
        }
      });
    }
    for (Scratch& scratch : context.scratch) scratch.staged = nullptr;
    context.for_tasks(tasks.size(), [&](Index task, Scratch& scratch) {
      context.kernels.multiply(tasks[task], scratch);
    });
  }

 private:
  struct Group {
    Index matrix;
    Range rows;
  };
  std::vector<Group> groups_;
};

Array<float> project(Context& context, const Tensor& x, const Matrix& weight, Gate gate) {
  weight.check_shape(1, weight.out, weight.in);
  const auto input = x.view<float>({kAny, weight.in});
  const Index tokens = input.shape[0];
  auto out = context.result<float>({tokens, weight.out});
  Batch batch(tokens);
  for (Index token = 0; token < tokens; ++token) {
    batch.inputs[token] = input.row(token);
    batch.outputs[token] = out.row(token);
  }
  batch.add_group(0, {0, tokens});
  batch.multiply(context, weight, gate);
  return out;
}

// Runs the chosen experts on some tokens. Returns where each choice's output is, or null for −1.
std::vector<float*> run_experts(Context& context, const View<float>& x,
                                const View<std::int32_t>& chosen, Range tokens, const Matrix& gate,
                                const Matrix& up, const Matrix& down, float limit) {
  const Index choices = chosen.shape[1];
  std::vector<Index> next_row(gate.count + 1);  // a counting sort by expert
  for (Index token = tokens.first; token < tokens.first + tokens.count; ++token) {
    for (const Index expert : std::span(chosen.row(token), choices)) {
      require(expert >= -1 && expert < gate.count, "chosen holds ", expert, ", but there are ",
              gate.count, " experts");
      if (expert >= 0) ++next_row[expert + 1];
    }
  }
  std::partial_sum(next_row.begin(), next_row.end(), next_row.begin());

  const Index rows = next_row.back();
  Batch batch(rows);
  for (Index expert = 0; expert < gate.count; ++expert) {
    batch.add_group(expert, {next_row[expert], next_row[expert + 1] - next_row[expert]});
  }
  float* inner = context.shared[0].as<float>(rows * up.out);
  float* outer = context.shared[1].as<float>(rows * down.out);
  std::vector<float*> terms(tokens.count * choices);
  for (Index t = 0; t < tokens.count; ++t) {
    for (Index choice = 0; choice < choices; ++choice) {
      const Index expert = chosen.row(tokens.first + t)[choice];
      if (expert < 0) continue;
      const Index row = next_row[expert]++;
      batch.inputs[row] = x.row(tokens.first + t);
      batch.outputs[row] = inner + row * up.out;
      terms[t * choices + choice] = outer + row * down.out;
    }
  }
  batch.multiply(context, up, {&gate, limit});
  for (Index row = 0; row < rows; ++row) {
    batch.inputs[row] = std::exchange(batch.outputs[row], outer + row * down.out);
  }
  batch.multiply(context, down);
  return terms;
}

}  // namespace

Array<float> linear(Context& context, const Tensor& x, const Matrix& weight) {
  return project(context, x, weight, {});
}

Array<float> swiglu(Context& context, const Tensor& x, const Matrix& gate, const Matrix& up,
                    float limit) {
  gate.check_shape(1, up.out, up.in);
  return project(context, x, up, {&gate, limit});
}

Array<float> linear_per_head(Context& context, const Tensor& x, const Matrix& weight) {
  const auto input = x.view<float>({kAny, weight.count, weight.in});
  const Index tokens = input.shape[0];
  auto out = context.result<float>({tokens, weight.count, weight.out});
  Batch batch(weight.count * tokens);
  for (Index head = 0; head < weight.count; ++head) {
    for (Index token = 0; token < tokens; ++token) {
      batch.inputs[head * tokens + token] = input.row(token, head);
      batch.outputs[head * tokens + token] = out.row(token, head);
    }
    batch.add_group(head, {head * tokens, tokens});
  }
  batch.multiply(context, weight);
  return out;
}

template <class Total>
Array<Total> experts(Context& context, const Tensor& x, const Tensor& chosen, const Tensor& weights,
                     const Matrix& gate, const Matrix& up, const Matrix& down, float limit) {
  const Index hidden = gate.in;
  up.check_shape(gate.count, gate.out, hidden);
  down.check_shape(gate.count, hidden, gate.out);
  const auto input = x.view<float>({kAny, hidden});
  const auto choice = chosen.view<std::int32_t>({input.shape[0], kAny});
  const Index choices = choice.shape[1];
  const auto weight = weights.view<float>({input.shape[0], choices});
  auto out = context.result<Total>({input.shape[0], hidden});

  // Bounds the working memory, while leaving each expert enough rows to repay reading it.
  constexpr Index kTermValues = 1 << 22, kFewestTokens = 512;
  const Index most = std::max(kFewestTokens, kTermValues / std::max<Index>(choices * hidden, 1));
  split({0, input.shape[0]}, most, [&](Range tokens) {
    const std::vector<float*> terms =
        run_experts(context, input, choice, tokens, gate, up, down, limit);
    context.for_rows(tokens.count, choices * hidden, [&](Index t, Scratch&) {
      const auto own = std::span(terms).subspan(t * choices, choices);
      const Index token = tokens.first + t;
      if constexpr (std::is_same_v<Total, double>) {
        context.kernels.sum_to_double(own, weight.row(token), hidden, out.row(token));
      } else {
        context.kernels.sum_to_float(own, weight.row(token), hidden, out.row(token));
      }
    });
  });
  return out;
}

template Array<float> experts(Context&, const Tensor&, const Tensor&, const Tensor&, const Matrix&,
                              const Matrix&, const Matrix&, float);
template Array<double> experts(Context&, const Tensor&, const Tensor&, const Tensor&, const Matrix&,
                               const Matrix&, const Matrix&, float);

}  // namespace baton
