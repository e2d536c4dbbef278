// The operands of operands.py, checked once so that kernels can trust them.
#pragma once

#include <algorithm>
#include <limits>
#include <optional>
#include <vector>

#include "tensor.h"

namespace baton {

constexpr Index kScaleBlock = 128;  // FP8 values that share a scale
constexpr Index kNoWindow = std::numeric_limits<Index>::max();

struct Range {
  Index first, count;
};

// The codes of grouped.py.
enum class Code { none, int4, int8, fp4 };

constexpr Index block_inputs(Code code) { return code == Code::fp4 ? 16 : 32; }
constexpr Index word_inputs(Code code) { return code == Code::int8 ? 4 : 8; }

// A `Grouped` of grouped.py, as it arrived.
struct GroupedParts {
  Code code;
  Index group;
  Tensor codes, scales;
  std::optional<Tensor> zeros, factors;
};

// What turns a matrix's codes into weights.
struct Groups {
  Index count = 0, blocks = 0;  // in a row, and in a group
  Dtype scale_dtype = Dtype::other;
  const void* scales = nullptr;         // [matrices, panels, count, panel_width]
  const std::uint8_t* zeros = nullptr;  // the same
  const float* factors = nullptr;       // [matrices, panels, 1, panel_width]
};

// Packed weights [count, out, in].
//
// A *panel* holds as many output rows as two vectors have lanes, side by side. It is a sequence of
// *steps*, each with two consecutive inputs of every row: [row][2] for bf16 and FP8, so that a
// 32-bit lane holds a bf16 pair, and [2][row] for float32. An odd width ends with zeros.
//
// A step of codes is a 32-bit word for each row, whose first inputs are in the low halves of its
// bytes (for 4 bits) or of its byte pairs (for 8). Rows are padded to whole blocks of steps.
struct Matrix {
  const char* name;
  Index count, out, in;
  Index panel_width, panels, steps, blocks;
  Dtype dtype;
  void* data;     // [count, panels, steps, 2 × panel_width]
  float* scales;  // [count, panels, blocks, panel_width], for FP8
  Code code = Code::none;
  Groups groups;

  Matrix(Index count, Index out, Index in, Index panel_width, const Tensor& data,
         const std::optional<Tensor>& scales);
  Matrix(Index count, Index out, Index in, Index panel_width, const GroupedParts& parts);

  void check_shape(Index expected_count, Index expected_out, Index expected_in) const;

  Index panel_size() const { return steps * 2 * panel_width; }

  template <class Stored>
  Stored* panel(Index matrix, Index index) const {
    return static_cast<Stored*>(data) + (matrix * panels + index) * panel_size();
  }

  std::uint32_t* panel_codes(Index matrix, Index index) const {
    return static_cast<std::uint32_t*>(data) + (matrix * panels + index) * steps * panel_width;
  }

  float* panel_scales(Index matrix, Index index) const {
    return scales + (matrix * panels + index) * blocks * panel_width;
  }
};

struct Paged {
  const char* name;
  Index pages, heads, page_size, width;
  Dtype dtype;
  char* data;
  float* scales = nullptr;

  Paged(const Tensor& values, const std::optional<Tensor>& scales);

  void check_shape(Index expected_heads, Index expected_width) const;
  void check_same_pages(const Paged& other) const;

  // Rows are numbered through the whole cache.
  Index row_at(Index page, Index head, Index offset) const {
    return (page * heads + head) * page_size + offset;
  }
  Index row_of_slot(Index slot, Index head) const {
    return row_at(slot / page_size, head, slot % page_size);
  }
  Index row_bytes() const { return width * stored_size(dtype); }
  char* values_of(Index row) const { return data + row * row_bytes(); }
  float* scales_of(Index row) const { return scales + row * ceil_div(width, kScaleBlock); }
};

// RMS norm without a bias, and layer norm with one.
struct Norm {
  Tensor weight;
  std::optional<Tensor> bias;
  float eps;
};

struct Rotation {
  Tensor positions, table;
  bool interleaved;
};

// A table of RoPE's cosines and sines, for vectors of at most some width.
class Angles {
 public:
  Angles(const Tensor& table, Index widest);

  Index positions() const { return table_.shape[0]; }
  Index width() const { return table_.shape[1]; }
  Index pairs() const { return width() / 2; }
  const float* at(Index position) const { return table_.row(position); }

 private:
  View<float> table_;
};

struct TokenMap {
  List<std::int32_t> positions, sequences;
  Index tokens_per_entry;

  TokenMap(const Tensor& positions, const Tensor& sequences, const Tensor& page_table,
           Index tokens_per_entry);

  // Every entry that a token sees must lie in a page of the cache.
  void check_pages(const Paged& cache, Index window = kNoWindow) const;
  // The same for one token alone.
  void check_pages_of(Index token, const Paged& cache, Index window) const;

  // A token sees the entries [first_visible, visible).
  Index visible(Index token) const { return (positions[token] + Index{1}) / tokens_per_entry; }
  Index first_visible(Index token, Index window) const {
    return std::max<Index>(visible(token) - window, 0);
  }
  Index size() const { return positions.size; }
  List<std::int32_t> pages(Index token) const {
    const auto* table = static_cast<const std::int32_t*>(page_table_.data);
    return {table + sequences[token] * page_table_.strides[0], page_table_.shape[1],
            page_table_.strides[1]};
  }

 private:
  // The columns of the page table that hold what a token sees.
  Range visible_columns(Index token, const Paged& cache, Index window) const;
  void check_page(Index token, Index column, const Paged& cache) const;

  Tensor page_table_;
};

// Cached vectors of one head, each both a key and a value.
struct Entries {
  Paged plain, rotated;
  TokenMap tokens;
};

struct Compression {
  Paged states;
  Tensor bias;
  Norm norm;
  std::vector<Paged> caches;
};

struct HyperWeights {
  Tensor fn, scale, base;
  float eps;
  Index iterations;
};

struct Sampling {
  float temperature, top_p, min_p;
  Index top_k;
  std::uint64_t noise_key;
};

struct SamplingRows {
  List<float> temperature, top_p, min_p;
  List<std::int32_t> top_k;
  List<std::int64_t> noise_keys;

  Sampling operator[](Index i) const {
    return {temperature[i], top_p[i], min_p[i], top_k[i], std::uint64_t(noise_keys[i])};
  }
};

// Every entry must lie in [0, limit).
void check_indices(const List<std::int32_t>& indices, Index limit, const char* name);

}  // namespace baton
