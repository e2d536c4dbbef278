// What each instruction set provides: single-threaded arithmetic on operands already checked.
#pragma once

#include <span>

#include "operands.h"

namespace baton {

// One thread's working memory.
struct alignas(64) Scratch {
  Buffer operands, panels, sums, scores, probabilities, softmax, selection;
  Buffer converted[2];                   // rows of each cache that attention reads
  const float* const* staged = nullptr;  // the inputs that `operands` holds, during a product
  Code staged_for = Code::none;          // and the codes that they were rounded for
};

// A few rows of activations times a few panels of one matrix.
struct Product {
  const float* const* inputs;
  float* const* outputs;
  Index rows;
  const Matrix* weight;
  const Matrix* gate;  // if given, each output is multiplied by silu(gate·x)
  float limit;         // then on the size of both factors, though the gate has no lower bound
  Index matrix, first_panel, panels;
  bool may_round;  // whether inputs that meet codes may become integers
};

// A score is the sum of q·k over the parts of a key. A value's parts lie side by side in `out`.
struct Attention {
  static constexpr int kMostSources = 2, kMostCaches = 2;

  // Caches with the same pages. The parts of a key are the first of them.
  struct Source {
    std::span<const Paged* const> caches;
    const TokenMap* tokens;
  };
  std::span<const View<float>> queries;  // [tokens, heads, width], for each part of a key
  std::span<const Source> sources;       // of the same widths; one softmax covers them all
  Range values;                          // which of the caches are the parts of a value
  float scale;
  View<float> out;               // [tokens, heads, width of a value]; it may hold the queries
  const float* sinks = nullptr;  // for each head, a score that has no value
};

// Tokens of one sequence, and query heads that share a head of the cache.
struct AttentionTask {
  struct Keys {
    const std::int32_t* positions;  // the keys, or null for 0, 1, 2, ...
    const std::int32_t* begins;     // each of the tokens sees the keys [begin, end) of those
    const std::int32_t* ends;
  };
  Range tokens, heads;
  Index cache_head;
  Keys keys[Attention::kMostSources];
};

// What one token adds to a compressed entry.
struct PooledRow {
  const float *values, *scores, *bias;
};

struct Indexer {
  View<float> queries, head_weights;
  const Paged* keys;
  const TokenMap* tokens;
};

constexpr Index kKeyBlock = 128;  // keys that are handled together, from a multiple of this

struct Kernels {
  Index panel_width;

  // `rows` are the panel's rows of the source, in the matrix's type.
  void (*pack)(const Matrix&, Index matrix, Index panel, std::span<const void* const> rows);
  // A panel of codes as float32 [padded inputs, panel_width].
  void (*dequantise)(const Matrix&, Index matrix, Index panel, float* out);
  void (*multiply)(const Product&, Scratch&);
  Index (*task_panels)(Index rows);  // how many a Product should have
  // Σ weights[j] · terms[j], skipping null terms.
  void (*sum_to_float)(std::span<float* const> terms, const float* weights, Index width, float*);
  void (*sum_to_double)(std::span<float* const> terms, const float* weights, Index width, double*);
  // Adds x·row to each of `sums`, for rows that are `stride` apart.
  void (*add_dots)(const float* x, const float* rows, Index stride, Index width,
                   std::span<float> sums);
  // Σ softmax(scores + bias) · values over the rows, for each column alone.
  void (*pool)(std::span<const PooledRow> rows, Index width, float* out, Scratch&);

  // The weight may be null.
  void (*rms_norm)(const float* x, const float* weight, float eps, Index width, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, Index width,
                     float* out);
  void (*rotate)(float* x, const float* angles, Index pairs, bool interleaved);
  void (*rotate_back)(float* x, const float* angles, Index pairs);  // interleaved
  void (*store)(const float* x, const Paged&, Index row);

  void (*attend)(const Attention&, const AttentionTask&, Scratch&);
  // scores[token][position], for tokens of one sequence. Rows are padded to whole key blocks.
  void (*score_keys)(const Indexer&, Range tokens, Range positions, float* const* scores, Scratch&);

  std::int32_t (*sample)(const float* logits, Index size, const Sampling&, Scratch&);
  struct Normaliser {
    float highest, log_sum;  // log-softmax is (logit − highest) − log_sum
  };
  Normaliser (*softmax_normaliser)(const float* logits, Index size);
};

struct InstructionSet {
  Kernels float32;
  Kernels bfloat16;  // may round what it multiplies
};

namespace portable {
extern const InstructionSet kInstructionSet;
}
namespace avx2 {
extern const InstructionSet kInstructionSet;
}
namespace avx512f {
extern const InstructionSet kInstructionSet;
}
namespace avx512 {
extern const InstructionSet kInstructionSet;
}

}  // namespace baton
