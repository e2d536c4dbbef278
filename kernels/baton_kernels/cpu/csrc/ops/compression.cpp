// Compressed entries: each pools the states of a group of tokens, once the last of them arrives.
#include "ops/ops.h"

namespace baton {
namespace {

// A `Compression` that has been checked.
class Compressor {
 public:
  Compressor(const Compression& compression, const Tensor& table)
      : states_(compression.states),
        caches_(compression.caches),
        bias_(compression.bias.view<float>({kAny, kAny})),
        weight_(compression.norm.weight.view<float>({kAny})),
        eps_(compression.norm.eps),
        ratio_(bias_.shape[0]),
        projected_(bias_.shape[1]),
        width_(weight_.shape[0]),
        angles_(table, width_) {
    require(ratio_ > 0 && (projected_ == width_ || projected_ == 2 * width_),
            "bias must have rows that are once or twice as wide as the norm's weight");
    require(!compression.norm.bias, "a compressor's norm has no bias");
    require(states_.dtype == Dtype::float32, "states must be float32");
    states_.check_shape(1, 2 * projected_);
    Index stored = 0;
    for (const Paged& cache : caches_) {
      cache.check_shape(1, cache.width);
      stored += cache.width;
    }
    require(stored == width_, "caches must hold ", width_, " values together, not ", stored);
  }

  bool ends_group(Index position) const { return (position + 1) % ratio_ == 0; }
  Index pooled_tokens() const { return ratio_ * projected_ / width_; }
  Index pooled_values() const { return ratio_ * projected_; }

  void check(const TokenMap& tokens, Index token, Index slot) const {
    tokens.check_pages_of(token, states_, pooled_tokens());
    require(tokens.visible(token) - ratio_ < angles_.positions(), "positions holds ",
            tokens.positions[token], ", whose group is outside table");
    for (const Paged& cache : caches_) {
      require(slot >= 0 && slot < cache.pages * cache.page_size, "slots holds ", slot,
              ", which is outside ", cache.name);
    }
  }

  void write(const Kernels& kernels, const TokenMap& tokens, Index token, Index slot,
             Scratch& scratch) const {
    float* entry = scratch.operands.as<float>(width_);
    kernels.pool(pooled_rows(tokens, token, scratch.selection), width_, entry, scratch);
    kernels.rms_norm(entry, weight_.data, eps_, width_, entry);
    const float* angles = angles_.at(tokens.visible(token) - ratio_);
    kernels.rotate(entry + width_ - angles_.width(), angles, angles_.pairs(), true);
    for (const Paged& cache : caches_) {
      kernels.store(entry, cache, cache.row_of_slot(slot, 0));
      entry += cache.width;
    }
  }

 private:
  // If groups overlap, the earlier gives its first halves and the later its second halves.
  std::span<const PooledRow> pooled_rows(const TokenMap& tokens, Index token, Buffer& spare) const {
    const Index end = tokens.visible(token), start = end - pooled_tokens();
    const List<std::int32_t> pages = tokens.pages(token);
    PooledRow* rows = spare.as<PooledRow>(pooled_tokens());
    std::size_t count = 0;
    for (Index position = std::max<Index>(start, 0); position < end; ++position) {
      const Index page = pages[position / states_.page_size];
      const Index row = states_.row_at(page, 0, position % states_.page_size);
      const Index column = (position - start) / ratio_ * width_;
      const float* values = reinterpret_cast<const float*>(states_.values_of(row)) + column;
      rows[count++] = {values, values + projected_, bias_.row(position % ratio_) + column};
    }
    return {rows, count};
  }

  const Paged& states_;
  const std::vector<Paged>& caches_;
  const View<float> bias_, weight_;
  const float eps_;
  const Index ratio_, projected_, width_;
  const Angles angles_;
};

}  // namespace

void compress(Context& context, const Compression& compression, const TokenMap& tokens,
              const Tensor& slots, const Tensor& table) {
  require(tokens.tokens_per_entry == 1, "tokens must address the states, one for each token");
  const Compressor compressor(compression, table);
  const auto where = slots.list<std::int32_t>(tokens.size());
  std::vector<Index> last_tokens;
  for (Index token = 0; token < tokens.size(); ++token) {
    if (!compressor.ends_group(tokens.positions[token])) continue;
    compressor.check(tokens, token, where[token]);
    last_tokens.push_back(token);
  }
  context.for_rows(last_tokens.size(), compressor.pooled_values(), [&](Index i, Scratch& scratch) {
    compressor.write(context.kernels, tokens, last_tokens[i], where[last_tokens[i]], scratch);
  });
}

}  // namespace baton
