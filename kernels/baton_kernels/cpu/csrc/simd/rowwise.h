// Ops on one row at a time: dot products, norms, RoPE, and writing to the cache.
#pragma once

namespace baton::BATON_ISA {

// Several rows at once hide the latency of an addition. Each has its own sum.
inline void add_dots(const float* x, const float* rows, Index stride, Index width,
                     std::span<float> sums) {
  constexpr int kRows = 4;
  const Index count = sums.size();
  for (Index first = 0; first < count; first += kRows) {
    const float* own[kRows];
    for (int r = 0; r < kRows; ++r) own[r] = rows + std::min(first + r, count - 1) * stride;
    Floats totals[kRows] = {};
    for (Index i = 0; i < width; i += kLanes) {
      const Floats inputs = load(x + i, width - i);
      BATON_UNROLL
      for (int r = 0; r < kRows; ++r) {
        totals[r] = fma(inputs, load(own[r] + i, width - i), totals[r]);
      }
    }
    BATON_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (first + r < count) sums[first + r] += sum_of_lanes(totals[r]);
    }
  }
}

// The mean of (x − centre)².
inline float mean_square(const float* x, Index width, float centre) {
  Floats sum{};
  for (Index i = 0; i < width; i += kLanes) {
    const Floats offset = load(x + i, width - i, centre) - centre;
    sum = fma(offset, offset, sum);
  }
  return sum_of_lanes(sum) / width;
}

inline void rms_norm(const float* x, const float* weight, float eps, Index width, float* out) {
  const float factor = 1 / std::sqrt(mean_square(x, width, 0) + eps);
  if (!weight) return convert(x, width, factor, out);
  for (Index i = 0; i < width; ++i) out[i] = x[i] * factor * weight[i];
}

inline void layer_norm(const float* x, const float* weight, const float* bias, float eps,
                       Index width, float* out) {
  Floats sum{};
  for (Index i = 0; i < width; i += kLanes) sum += load(x + i, width - i);
  const float mean = sum_of_lanes(sum) / width;
  const float factor = 1 / std::sqrt(mean_square(x, width, mean) + eps);
  for (Index i = 0; i < width; ++i) out[i] = (x[i] - mean) * factor * weight[i] + bias[i];
}

template <int kStride, int kDirection = 1>
BATON_INLINE void rotate_pairs(float* first, float* second, const float* angles, Index pairs) {
  for (Index i = 0; i < pairs; ++i) {
    const float a = first[i * kStride], b = second[i * kStride];
    const float cos = angles[i], sin = kDirection * angles[pairs + i];
    first[i * kStride] = a * cos - b * sin;
    second[i * kStride] = b * cos + a * sin;
  }
}

inline void rotate(float* x, const float* angles, Index pairs, bool interleaved) {
  if (interleaved) return rotate_pairs<2>(x, x + 1, angles, pairs);
  rotate_pairs<1>(x, x + pairs, angles, pairs);
}

inline void rotate_back(float* x, const float* angles, Index pairs) {
  rotate_pairs<2, -1>(x, x + 1, angles, pairs);
}

// The smallest power of two that brings the values within FP8's range, as in fp8.quantise.
inline float fp8_scale(const float* x, Index count) {
  Floats largest = splat(1e-4f);
  for (Index i = 0; i < count; i += kLanes) {
    largest = max(Floats(Words(load(x + i, count - i)) & 0x7FFFFFFF), largest);
  }
  int exponent = 0;
  const float mantissa = std::frexp(max_of_lanes(largest) / 448, &exponent);
  return std::ldexp(1.0f, exponent - (mantissa == 0.5f));
}

inline void store_row(const float* x, const Paged& cache, Index index) {
  void* row = cache.values_of(index);
  if (cache.dtype == Dtype::float32) return convert(x, cache.width, 1, static_cast<float*>(row));
  if (cache.dtype == Dtype::bfloat16) return convert(x, cache.width, 1, static_cast<Bf16*>(row));
  float* scale = cache.scales_of(index);
  for (Index i = 0; i < cache.width; i += kScaleBlock, ++scale) {
    const Index count = std::min(kScaleBlock, cache.width - i);
    *scale = fp8_scale(x + i, count);
    convert(x + i, count, 1 / *scale, static_cast<Fp8*>(row) + i);
  }
}

}  // namespace baton::BATON_ISA
