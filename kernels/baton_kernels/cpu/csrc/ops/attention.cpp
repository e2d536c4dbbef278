// Attention is divided by tokens and heads, never by keys, so that one thread makes each sum.
#include "ops/ops.h"

namespace baton {
namespace {

// The keys of each token: [begin, end) of its `positions`, or of 0, 1, 2, ... where null.
struct Keys {
  std::vector<std::int32_t> begins, ends;
  std::vector<const std::int32_t*> positions;

  Keys(const TokenMap& tokens, Index window)
      : begins(tokens.size()), ends(tokens.size()), positions(tokens.size()) {
    for (Index token = 0; token < tokens.size(); ++token) {
      begins[token] = tokens.first_visible(token, window);
      ends[token] = tokens.positions[token] + 1;
    }
  }

  // Whether the keys of two tokens of a sequence form one range, which a task can read for both.
  bool adjoin(Index a, Index b) const {
    return !positions[a] && !positions[b] && begins[a] <= ends[b] && begins[b] <= ends[a];
  }

  void restrict_to(const View<std::int32_t>& selected, Index token) {
    const std::int32_t *row = selected.row(token), *end = row + selected.shape[1];
    const std::int32_t* padding = std::partition_point(row, end, [](int key) { return key >= 0; });
    const Index count = padding - row;
    int faults = count == 0 || row[0] < 0 || row[count - 1] >= ends[token];
    for (Index i = 1; i < count; ++i) faults |= row[i] <= row[i - 1];
    for (const std::int32_t* key = padding; key != end; ++key) faults |= *key != -1;
    require(!faults, "selected must hold visible positions in ascending order, then -1, but row ",
            token, " does not");
    ends[token] = count;
    // A selection without gaps is dense, and can share its keys with its neighbours.
    if (row[count - 1] != count - 1) positions[token] = row;
  }
};

void check_caches(const Attention& op, Index window) {
  op.tokens->check_pages(*op.values, window);
  for (const Attention::Part& part : op.parts) {
    require(part.keys->pages == op.values->pages && part.keys->page_size == op.values->page_size,
            part.keys->name, " and ", op.values->name, " must have the same pages");
  }
}

void attend(Context& context, const Attention& op, const Keys& keys) {
  const TokenMap& tokens = *op.tokens;
  const Index cache_heads = op.values->heads, group = op.out.shape[1] / cache_heads;
  if (tokens.size() == 0 || group == 0) return;

  // More rows in a task share the cost of gathering keys, until they outgrow the cache.
  const Index task_rows = op.values->width <= 128 ? 192 : 96;
  std::vector<Range> runs;
  for (Index first = 0, end = 1; first < tokens.size(); first = end++) {
    while (end < tokens.size() && tokens.sequences[end] == tokens.sequences[first] &&
           keys.adjoin(end - 1, end)) {
      ++end;
    }
    split({first, end - first}, std::max<Index>(task_rows / group, 1),
          [&](Range run) { runs.push_back(run); });
  }
  // Heads that share keys are separated only to give every thread a task.
  const Index head_parts = ceil_div(context.pool.threads(), runs.size() * cache_heads);
  std::vector<AttentionTask> tasks;
  for (Index head = 0; head < cache_heads; ++head) {
    for (const Range run : runs) {
      split({head * group, group}, ceil_div(group, head_parts), [&](Range heads) {
        tasks.push_back({run, heads, head, keys.positions[run.first], &keys.begins[run.first],
                         &keys.ends[run.first]});
      });
    }
  }
  context.for_tasks(tasks.size(), [&](Index task, Scratch& scratch) {
    context.kernels.attend(op, tasks[task], scratch);
  });
}

}  // namespace

Array<float> attention(Context& context, const Tensor& queries, const Paged& keys,
                       const Paged& values, const TokenMap& tokens, float scale, Index window) {
  require(window > 0, "window must be positive, not ", window);
  values.check_shape(keys.heads, keys.width);
  const Attention::Part parts[] = {{queries.view<float>({tokens.size(), kAny, keys.width}), &keys}};
  const Index heads = queries.shape[1];
  require(heads % keys.heads == 0, "the ", heads, " heads of queries must be a multiple of the ",
          keys.heads, " heads of keys");
  auto out = context.result<float>({tokens.size(), heads, values.width});
  const Attention op{parts, &values, &tokens, scale, out};
  check_caches(op, window);
  attend(context, op, Keys(tokens, window));
  return out;
}

Array<float> latent_attention(Context& context, const Tensor& latent_queries,
                              const Tensor& rope_queries, const Paged& latents,
                              const Paged& rope_keys, const TokenMap& tokens,
                              const std::optional<Tensor>& selected, float scale) {
  latents.check_shape(1, latents.width);
  rope_keys.check_shape(1, rope_keys.width);
  const Index heads = latent_queries.shape[1];
  const Attention::Part parts[] = {
      {latent_queries.view<float>({tokens.size(), kAny, latents.width}), &latents},
      {rope_queries.view<float>({tokens.size(), heads, rope_keys.width}), &rope_keys}};
  auto out = context.result<float>({tokens.size(), heads, latents.width});
  const Attention op{parts, &latents, &tokens, scale, out};
  check_caches(op, kNoWindow);
  Keys keys(tokens, kNoWindow);
  if (selected) {
    const auto rows = selected->view<std::int32_t>({tokens.size(), kAny});
    context.for_rows(tokens.size(), rows.shape[1],
                     [&](Index token, Scratch&) { keys.restrict_to(rows, token); });
  }
  attend(context, op, keys);
  return out;
}

}  // namespace baton
