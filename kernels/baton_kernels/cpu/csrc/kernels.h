// What each instruction set provides: single-threaded arithmetic on operands already checked.
#pragma once

#include <span>

#include "operands.h"

namespace baton {

// One thread's working memory.
struct alignas(64) Scratch {
  Buffer operands, panels, sums, scores, probabilities, softmax, selection;
  Buffer converted[3];                   // cache rows: two kinds of key, and the values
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
  Index matrix, first_panel, panels;
  bool may_round;  // whether inputs that meet codes may become integers
};

struct Range {
  Index first, count;
};

// A score is the sum of q·k over the parts.
struct Attention {
  struct Part {
    View<float> queries;  // [tokens, heads, width]
    const Paged* keys;
  };
  std::span<const Part> parts;
  const Paged* values;
  const TokenMap* tokens;
  float scale;
  View<float> out;  // [tokens, heads, width of the values]
};

// Tokens of one sequence, and query heads that share a head of the cache.
struct AttentionTask {
  Range tokens, heads;
  Index cache_head;
  const std::int32_t* positions;  // the keys, or null for 0, 1, 2, ...
  const std::int32_t* begins;     // each of the tokens sees the keys [begin, end) of those
  const std::int32_t* ends;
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

  void (*rms_norm)(const float* x, const float* weight, float eps, Index width, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, Index width,
                     float* out);
  void (*rotate)(float* x, const float* angles, Index pairs, bool interleaved);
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
