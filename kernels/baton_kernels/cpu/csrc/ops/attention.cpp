// Attention is divided by tokens and heads, never by keys, so that one thread makes each sum.
#include "ops/ops.h"

namespace baton {
namespace {

// What each token sees of a source: [begin, end) of its `positions`, or of 0, 1, 2, ... where null.
class VisibleKeys {
 public:
  VisibleKeys(const Attention::Source& source, Index window)
      : begins_(source.tokens->size()), ends_(begins_.size()), positions_(begins_.size()) {
    source.tokens->check_pages(*source.caches[0], window);
    source.caches[0]->check_same_pages(*source.caches.back());
    for (Index token = 0; token < source.tokens->size(); ++token) {
      begins_[token] = source.tokens->first_visible(token, window);
      ends_[token] = source.tokens->visible(token);
    }
  }

  VisibleKeys(Context& context, const Attention::Source& source,
              const std::optional<Tensor>& selected)
      : VisibleKeys(source, kNoWindow) {
    if (!selected) return;
    const auto rows = selected->view<std::int32_t>({source.tokens->size(), kAny});
    context.for_rows(rows.shape[0], rows.shape[1],
                     [&](Index token, Scratch&) { restrict_to(rows, token); });
  }

  // Whether the keys of two tokens of a sequence form one range, which a task can read for both.
  bool adjoin(Index a, Index b) const {
    return !positions_[a] && !positions_[b] && begins_[a] <= ends_[b] && begins_[b] <= ends_[a];
  }

  AttentionTask::Keys from(Index token) const {
    return {positions_[token], &begins_[token], &ends_[token]};
  }

 private:
  void restrict_to(const View<std::int32_t>& selected, Index token) {
    const std::int32_t *row = selected.row(token), *end = row + selected.shape[1];
    const std::int32_t* padding = std::partition_point(row, end, [](int key) { return key >= 0; });
    const Index count = padding - row;
    int faults = count == 0 ? ends_[token] > 0 : row[0] < 0 || row[count - 1] >= ends_[token];
    for (Index i = 1; i < count; ++i) faults |= row[i] <= row[i - 1];
    for (const std::int32_t* key = padding; key != end; ++key) faults |= *key != -1;
    require(!faults, "selected must hold visible positions in ascending order, then -1, but row ",
            token, " does not");
    ends_[token] = count;
    // A selection without gaps is dense, and can share its keys with its neighbours.
    if (count > 0 && row[count - 1] != count - 1) positions_[token] = row;
  }

  std::vector<std::int32_t> begins_, ends_;
  std::vector<const std::int32_t*> positions_;
};

// Runs of at most `longest` tokens that can share their keys. There are `keys` for each source.
std::vector<Range> runs_of(const Attention& op, std::span<const VisibleKeys> keys, Index longest) {
  const auto joins_previous = [&](Index token) {
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const auto& sequences = op.sources[i].tokens->sequences;
      if (sequences[token] != sequences[token - 1]) return false;
      if (!keys[i].adjoin(token - 1, token)) return false;
    }
    return true;
  };
  const Index tokens = op.out.shape[0];
  std::vector<Range> runs;
  for (Index first = 0, end = 1; first < tokens; first = end++) {
    while (end < tokens && joins_previous(end)) ++end;
    split({first, end - first}, longest, [&](Range run) { runs.push_back(run); });
  }
  return runs;
}

std::vector<AttentionTask> tasks_of(const Context& context, const Attention& op,
                                    std::span<const VisibleKeys> keys) {
  const Index cache_heads = op.sources[0].caches[0]->heads, group = op.out.shape[1] / cache_heads;
  if (op.out.shape[0] == 0 || group == 0) return {};

  // More rows in a task share the cost of gathering keys, until they outgrow the cache.
  const Index task_rows = op.out.shape[2] <= 128 ? 192 : 96;
  const std::vector<Range> runs = runs_of(op, keys, std::max<Index>(task_rows / group, 1));
  // Heads that share keys are separated only to give every thread a task.
  const Index head_parts = ceil_div(context.pool.threads(), runs.size() * cache_heads);
  std::vector<AttentionTask> tasks;
  for (Index head = 0; head < cache_heads; ++head) {
    for (const Range run : runs) {
      split({head * group, group}, ceil_div(group, head_parts), [&](Range heads) {
        AttentionTask task{run, heads, head, {}};
        for (std::size_t i = 0; i < keys.size(); ++i) task.keys[i] = keys[i].from(run.first);
        tasks.push_back(task);
      });
    }
  }
  return tasks;
}

void attend(Context& context, const Attention& op, const VisibleKeys& keys) {
  const std::vector<AttentionTask> tasks = tasks_of(context, op, {&keys, 1});
  context.for_tasks(tasks.size(), [&](Index task, Scratch& scratch) {
    context.kernels.attend(op, tasks[task], scratch);
  });
}

// Calls visit(token, head).
template <class Visit>
void for_rows_of(const AttentionTask& task, const Visit& visit) {
  for (Index t = 0; t < task.tokens.count; ++t) {
    for (Index h = 0; h < task.heads.count; ++h) visit(task.tokens.first + t, task.heads.first + h);
  }
}

}  // namespace

Array<float> attention(Context& context, const Tensor& queries, const Paged& keys,
                       const Paged& values, const TokenMap& tokens, float scale, Index window) {
  require(window > 0, "window must be positive, not ", window);
  values.check_shape(keys.heads, keys.width);
  const View<float> parts[] = {queries.view<float>({tokens.size(), kAny, keys.width})};
  const Index heads = queries.shape[1];
  require(heads % keys.heads == 0, "the ", heads, " heads of queries must be a multiple of the ",
          keys.heads, " heads of keys");
  auto out = context.result<float>({tokens.size(), heads, values.width});
  const Paged* caches[] = {&keys, &values};
  const Attention::Source sources[] = {{caches, &tokens}};
  attend(context, {parts, sources, {1, 1}, scale, out}, VisibleKeys(sources[0], window));
  return out;
}

Array<float> latent_attention(Context& context, const Tensor& latent_queries,
                              const Tensor& rope_queries, const Paged& latents,
                              const Paged& rope_keys, const TokenMap& tokens,
                              const std::optional<Tensor>& selected, float scale) {
  latents.check_shape(1, latents.width);
  rope_keys.check_shape(1, rope_keys.width);
  const Index heads = latent_queries.shape[1];
  const View<float> parts[] = {latent_queries.view<float>({tokens.size(), kAny, latents.width}),
                               rope_queries.view<float>({tokens.size(), heads, rope_keys.width})};
  auto out = context.result<float>({tokens.size(), heads, latents.width});
  const Paged* caches[] = {&latents, &rope_keys};
  const Attention::Source sources[] = {{caches, &tokens}};
  attend(context, {parts, sources, {0, 1}, scale, out}, VisibleKeys(context, sources[0], selected));
  return out;
}

Array<float> compressed_attention(Context& context, const Tensor& queries, const Entries& recent,
                                  Index window, const std::optional<Entries>& compressed,
                                  const std::optional<Tensor>& selected, const Tensor& sinks,
                                  const Tensor& table, float eps, float scale) {
  require(window > 0, "window must be positive, not ", window);
  const Index tokens = recent.tokens.size();
  const Index plain = recent.plain.width, rotary = recent.rotated.width, width = plain + rotary;
  const auto input = queries.view<float>({tokens, kAny, width});
  const Index heads = input.shape[1];
  const Angles angles(table, rotary);
  require(angles.width() == rotary, "table must be as wide as rotated, which has ", rotary);
  check_indices(recent.tokens.positions, angles.positions(), "positions");

  const Paged* caches[Attention::kMostSources][Attention::kMostCaches];
  std::vector<Attention::Source> sources;
  const auto add_source = [&](const Entries& entries) {
    entries.plain.check_shape(1, plain);
    entries.rotated.check_shape(1, rotary);
    require(entries.tokens.size() == tokens, "both kinds of entries must have the same tokens");
    auto& own = caches[sources.size()];
    own[0] = &entries.plain;
    own[1] = &entries.rotated;
    return sources.emplace_back(Attention::Source{own, &entries.tokens});
  };
  std::vector<VisibleKeys> keys{VisibleKeys(add_source(recent), window)};
  if (compressed) keys.emplace_back(context, add_source(*compressed), selected);

  // The result holds the normalised and rotated queries until they have been read.
  auto out = context.result<float>({tokens, heads, width});
  const View<float> rotated{out.data + plain, out.shape, out.strides};
  const View<float> parts[] = {out, rotated};
  const Attention op{parts, sources, {0, 2}, scale, out, sinks.view<float>({heads}).data};
  const std::vector<AttentionTask> tasks = tasks_of(context, op, keys);
  const Kernels& kernels = context.kernels;
  const auto& positions = recent.tokens.positions;
  context.for_tasks(tasks.size(), [&](Index task, Scratch& scratch) {
    for_rows_of(tasks[task], [&](Index token, Index head) {
      kernels.rms_norm(input.row(token, head), nullptr, eps, width, out.row(token, head));
      kernels.rotate(rotated.row(token, head), angles.at(positions[token]), angles.pairs(), true);
    });
    kernels.attend(op, tasks[task], scratch);
    for_rows_of(tasks[task], [&](Index token, Index head) {
      kernels.rotate_back(rotated.row(token, head), angles.at(positions[token]), angles.pairs());
    });
  });
  return out;
}

}  // namespace baton
