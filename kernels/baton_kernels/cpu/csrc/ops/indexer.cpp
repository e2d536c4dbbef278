// Key selection: scores for a bounded number of tokens at a time, then the best of each row.
#include <numeric>

#include "ops/ops.h"
#include "top.h"

namespace baton {
namespace {

constexpr Index kScoresAtOnce = 1 << 21;
constexpr Index kTaskTokens = 8;  // they share the cost of gathering keys
constexpr Index kTaskKeys = 8 * kKeyBlock;

class Selection {
 public:
  Selection(Context& context, const Indexer& op, const View<std::int32_t>& out)
      : context_(context), op_(op), out_(out), count_(out.shape[1]) {}

  void run() {
    const Index tokens = op_.tokens->size();
    for (Index first = 0, end = 0; first < tokens; first = end) {
      Index total = 0;
      do total += row_size(end++);
      while (end < tokens && total + row_size(end) <= kScoresAtOnce);

      rows_.clear();
      float* row = context_.shared[0].as<float>(total);
      for (Index token = first; token < end; row += row_size(token++)) rows_.push_back(row);
      score(first, end);
      context_.for_rows(end - first, count_ + total / (end - first),
                        [&](Index t, Scratch& own) { choose(first + t, rows_[t], own); });
    }
  }

 private:
  Index length(Index token) const { return op_.tokens->visible(token); }

  // A token that keeps every key needs no scores.
  Index row_size(Index token) const {
    return length(token) <= count_ ? 0 : round_up(length(token), kKeyBlock);
  }

  void score(Index first, Index end) {
    std::vector<std::pair<Range, Range>> tasks;  // tokens, positions
    const auto& sequences = op_.tokens->sequences;
    for (Index token = first; token < end;) {
      Range run{token, 0};
      Index longest = 0;
      while (token < end && run.count < kTaskTokens && row_size(token) > 0 &&
             sequences[token] == sequences[run.first]) {
        longest = std::max(longest, length(token++));
        ++run.count;
      }
      if (run.count == 0) ++token;
      for (Index key = 0; key < longest; key += kTaskKeys) {
        tasks.push_back({run, {key, std::min(kTaskKeys, longest - key)}});
      }
    }
    context_.for_tasks(tasks.size(), [&](Index task, Scratch& scratch) {
      const auto [tokens, positions] = tasks[task];
      context_.kernels.score_keys(op_, tokens, positions, &rows_[tokens.first - first], scratch);
    });
  }

  void choose(Index token, const float* scores, Scratch& scratch) const {
    std::int32_t* row = out_.row(token);
    const Index keys = length(token);
    if (keys > count_) return select_top(scores, keys, count_, row, scratch.selection);
    std::iota(row, row + keys, 0);
    std::fill(row + keys, row + count_, -1);
  }

  Context& context_;
  const Indexer& op_;
  const View<std::int32_t>& out_;
  const Index count_;
  std::vector<float*> rows_;  // the scores of each token in hand
};

}  // namespace

Array<std::int32_t> select_keys(Context& context, const Tensor& queries, const Tensor& head_weights,
                                const Paged& keys, const TokenMap& tokens, Index count) {
  keys.check_shape(1, keys.width);
  tokens.check_pages(keys);
  const Indexer op{queries.view<float>({tokens.size(), kAny, keys.width}),
                   head_weights.view<float>({tokens.size(), queries.shape[1]}), &keys, &tokens};
  require(queries.shape[1] > 0, "queries must have at least one head");
  require(count > 0, "count must be positive, not ", count);
  auto out = context.result<std::int32_t>({tokens.size(), count});
  Selection(context, op, out).run();
  return out;
}

}  // namespace baton
