// The ops of reference/. Each checks its arguments, divides the work, and calls the kernels.
#pragma once

#include <tuple>

#include "ops/context.h"

namespace baton {

// weights.cpp
void pack(Context&, const Tensor& weight, const std::optional<Tensor>& scales,
          const Matrix& target);
Array<float> embed(Context&, const Matrix& table, const Tensor& tokens);

// products.cpp
Array<float> linear(Context&, const Tensor& x, const Matrix& weight);
Array<float> linear_per_head(Context&, const Tensor& x, const Matrix& weight);
Array<float> swiglu(Context&, const Tensor& x, const Matrix& gate, const Matrix& up, float limit);
template <class Total>
Array<Total> experts(Context&, const Tensor& x, const Tensor& chosen, const Tensor& weights,
                     const Matrix& gate, const Matrix& up, const Matrix& down, float limit);

// rowwise.cpp
Array<float> scale(Context&, const Tensor& x, float factor);
Array<float> add(Context&, const Tensor& x, const Tensor& y, float factor);
Array<float> rms_norm(Context&, const Tensor& x, const Tensor& weight, float eps);
void rotate(Context&, const Tensor& x, const Rotation&);
void write_cache(Context&, const Paged& cache, const Tensor& slots, const Tensor& x,
                 const std::optional<Norm>&, const std::optional<Rotation>&);

// streams.cpp: the two halves of `mix_norm`
using MergedStreams = std::tuple<Array<float>, Array<float>>;  // the mixing, and the norm
Array<float> update_streams(Context&, const Tensor& streams, const Tensor& update,
                            const Tensor& mixing);
MergedStreams merge_streams(Context&, const Tensor& streams, const HyperWeights&,
                            const Tensor& weight, float eps);

// compression.cpp
void compress(Context&, const Compression&, const TokenMap&, const Tensor& slots,
              const Tensor& table);

// pages.cpp
void gather_pages(Context&, const Tensor& source, const Tensor& pages, const Tensor& out);
void scatter_pages(Context&, const Tensor& target, const Tensor& pages, const Tensor& data);

// attention.cpp
Array<float> attention(Context&, const Tensor& queries, const Paged& keys, const Paged& values,
                       const TokenMap&, float scale, Index window);
Array<float> latent_attention(Context&, const Tensor& latent_queries, const Tensor& rope_queries,
                              const Paged& latents, const Paged& rope_keys, const TokenMap&,
                              const std::optional<Tensor>& selected, float scale);
Array<float> compressed_attention(Context&, const Tensor& queries, const Entries& recent,
                                  Index window, const std::optional<Entries>& compressed,
                                  const std::optional<Tensor>& selected, const Tensor& sinks,
                                  const Tensor& table, float eps, float scale);

// indexer.cpp
Array<std::int32_t> select_keys(Context&, const Tensor& queries, const Tensor& head_weights,
                                const Paged& keys, const TokenMap&, Index count);

// routing.cpp
using Routes = std::tuple<Array<std::int32_t>, Array<float>>;
struct GroupedRouter {
  Index groups, kept_groups, count;
  bool normalise;
  float scale;
};
Routes route_softmax(Context&, const Tensor& logits, Index count);
Routes route_grouped(Context&, const Tensor& logits, const Tensor& bias, const GroupedRouter&);
Routes route_softplus(Context&, const Tensor& logits, const Tensor& bias, Index count, float scale);
Routes route_hashed(Context&, const Tensor& logits, const Tensor& table, const Tensor& tokens,
                    float scale);

// sampling.cpp
using Logprobs = std::tuple<Array<float>, Array<std::int32_t>, Array<float>>;
Array<std::int32_t> sample(Context&, const Tensor& logits, const SamplingRows&);
Logprobs logprobs(Context&, const Tensor& logits, const Tensor& tokens, Index count);

}  // namespace baton
