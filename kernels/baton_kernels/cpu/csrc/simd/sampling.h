// Sampling without a sort.
//
// Every filter keeps a prefix of the tokens ranked by logit. For top-p, the draw is made first and
// checked after: if the winner lies outside the nucleus, so does every token ranked below it, and
// the draw is repeated among those above. That takes a few passes, and finds the same token.
#pragma once

namespace baton::BATON_ISA {

// Sums short runs in float32, and those sums in float64. term(i) gives the terms from i.
template <class Term>
double long_sum(Index size, const Term& term) {
  constexpr Index kRun = 16 * kLanes;
  double total = 0;
  for (Index first = 0; first < size; first += kRun) {
    Floats sum{};
    for (Index i = first; i < std::min(size, first + kRun); i += kLanes) sum += term(i);
    total += sum_of_lanes(sum);
  }
  return total;
}

inline Kernels::Normaliser softmax_normaliser(const float* logits, Index size) {
  const float top = highest(logits, size);
  const double total =
      long_sum(size, [&](Index i) { return exp(load(logits + i, size - i, -INFINITY) - top); });
  return {top, float(std::log(total))};
}

// The first of the highest logits.
inline Index argmax(const float* logits, Index size) {
  constexpr Index kRun = 512;
  Index best_run = 0;
  float best = -INFINITY;
  for (Index first = 0; first < size; first += kRun) {
    const float top = highest(logits + first, std::min(kRun, size - first));
    if (top > best) best = top, best_run = first;
  }
  return std::find(logits + best_run, logits + size - 1, best) - logits;
}

// MurmurHash3's finaliser, on a word or a vector of them.
template <class T>
BATON_INLINE T scramble(T word) {
  word = (word ^ word >> 16) * 0x85EBCA6B;
  word = (word ^ word >> 13) * 0xC2B2AE35;
  return word ^ word >> 16;
}

// The tokens that rank above a score and an index.
struct Prefix {
  float score;
  std::int32_t index;

  Ints holds(Floats scores, Index first) const {
    return (scores > score) | ((scores == score) & (counting(first) < index));
  }
};

// One row after temperature, padded to whole vectors with tokens that cannot be drawn.
struct Distribution {
  const float* scores;   // at most 0
  const float* weights;  // exp(scores)
  Index size;
  std::uint64_t noise_key;

  double mass(Prefix prefix) const {
    return long_sum(size, [&](Index i) {
      return prefix.holds(load(scores + i), i) ? load(weights + i) : Floats{};
    });
  }

  template <class T>
  T noise_bits(T tokens) const {
    return scramble(scramble(tokens ^ std::uint32_t(noise_key)) ^ std::uint32_t(noise_key >> 32));
  }

  // The score plus noise.gumbel.
  float perturbed(Index token) const {
    const double uniform = (noise_bits(std::uint32_t(token)) + 0.5) * 0x1p-32;
    return scores[token] - float(std::log(-std::log1p(-uniform)));
  }

  // The highest perturbed score among `winner` and the tokens of the prefix that pass min-p.
  Index draw(Index winner, Prefix prefix, float min_p) const {
    // The noise is below −log(uniform), so only a token with uniform < weight·exp(−best) can win.
    // Few pass that test, which needs no logarithm. The 1% covers rounding.
    float best = perturbed(winner), bound = 1.01f * 0x1p31f * std::exp(-best);
    for (Index i = 0; i < size; i += kLanes) {
      const Floats weight = load(weights + i);
      const Ints uniform = Ints(noise_bits(Words(counting(i))) >> 1);
      const Ints contends = (__builtin_convertvector(uniform, Floats) < weight * bound) &
                            (weight >= min_p) & prefix.holds(load(scores + i), i);
      if (!any(contends)) continue;
      for (Index token = i; token < i + kLanes; ++token) {
        if (!contends[token - i]) continue;
        const float value = perturbed(token);
        if (value < best || (value == best && token > winner)) continue;
        winner = token, best = value, bound = 1.01f * 0x1p31f * std::exp(-best);
      }
    }
    return winner;
  }
};

inline Prefix top_k(const float* scores, Index size, Index count, Scratch& scratch) {
  if (count <= 0 || count >= size) return {-INFINITY, 0};
  auto* kept = scratch.sums.as<std::int32_t>(count);
  select_top(scores, size, count, kept, scratch.selection);
  std::int32_t last = kept[0];
  for (Index i = 1; i < count; ++i) last = scores[kept[i]] <= scores[last] ? kept[i] : last;
  return {scores[last], last + 1};
}

inline std::int32_t sample(const float* logits, Index size, const Sampling& row, Scratch& scratch) {
  const Index best = argmax(logits, size);
  if (!(row.temperature > 0) || row.top_k == 1 || !std::isfinite(logits[best])) return best;

  float* scores = scratch.scores.as<float>(round_up(size, kLanes));
  float* weights = scratch.probabilities.as<float>(round_up(size, kLanes));
  const float top = logits[best];
  for (Index i = 0; i < size; i += kLanes) {
    const Floats scaled = (load(logits + i, size - i, -INFINITY) - top) / row.temperature;
    const Floats score = max(scaled, splat(-INFINITY));  // NaN is never drawn
    store(scores + i, score);
    store(weights + i, exp(score));
  }

  const Distribution distribution{scores, weights, size, row.noise_key};
  Prefix prefix = top_k(scores, size, row.top_k, scratch);
  if (row.top_p >= 1) return distribution.draw(best, prefix, row.min_p);
  const double nucleus = row.top_p * distribution.mass(prefix);
  while (true) {
    const std::int32_t winner = distribution.draw(best, prefix, row.min_p);
    prefix = {scores[winner], winner};
    if (winner == best || distribution.mass(prefix) < nucleus) return winner;
  }
}

}  // namespace baton::BATON_ISA
