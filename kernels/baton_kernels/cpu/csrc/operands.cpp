#include "operands.h"

namespace baton {
namespace {

float* checked_scales(const Tensor& values, const std::optional<Tensor>& scales, Shape shape) {
  values.check_stored_type();
  values.check_contiguous();
  require(scales.has_value() == (values.dtype == Dtype::float8), values.name,
          " must have scales if it is FP8, and only then");
  if (!scales) return nullptr;
  float* data = scales->view<float>(shape).data;
  scales->check_contiguous();
  return data;
}

}  // namespace

Matrix::Matrix(Index count, Index out, Index in, Index panel_width, const Tensor& data,
               const std::optional<Tensor>& scales)
    : name(data.name),
      count(count),
      out(out),
      in(in),
      panel_width(panel_width),
      panels(ceil_div(out, panel_width)),
      steps(ceil_div(in, 2)),
      blocks(ceil_div(in, kScaleBlock)),
      dtype(data.dtype),
      data(data.data) {
  require(count >= 0 && out >= 0 && in > 0, name, " must have at least one input");
  require(data.rank == 4 && data.shape == Extents{count, panels, steps, 2 * panel_width}, name,
          " was not packed for this instruction set");
  this->scales = checked_scales(data, scales, {count, panels, blocks, panel_width});
}

Matrix::Matrix(Index count, Index out, Index in, Index panel_width, const GroupedParts& parts)
    : name(parts.codes.name),
      count(count),
      out(out),
      in(in),
      panel_width(panel_width),
      panels(ceil_div(out, panel_width)),
      steps(round_up(in, block_inputs(parts.code)) / word_inputs(parts.code)),
      blocks(ceil_div(in, block_inputs(parts.code))),
      dtype(Dtype::uint8),
      data(parts.codes.data),
      scales(nullptr),
      code(parts.code) {
  require(count >= 0 && out >= 0 && in > 0, name, " must have at least one input");
  require(parts.group >= in || (parts.group > 0 && parts.group % block_inputs(code) == 0), name,
          " must have groups that are multiples of ", block_inputs(code), ", not ", parts.group);
  const auto checked = [&](const Tensor& part, Dtype type, Index length, Index width) {
    part.check(type, {count, panels, length, width});
    part.check_contiguous();
    return part.data;
  };
  checked(parts.codes, Dtype::uint8, steps, 4 * panel_width);
  groups.count = ceil_div(in, parts.group);
  groups.blocks = ceil_div(parts.group, block_inputs(code));
  groups.scale_dtype = parts.scales.dtype;
  constexpr Dtype kScaleTypes[] = {Dtype::float32, Dtype::float16, Dtype::bfloat16, Dtype::float8,
                                   Dtype::uint8};
  require(std::ranges::count(kScaleTypes, groups.scale_dtype), "scales have an unknown type");
  groups.scales = checked(parts.scales, groups.scale_dtype, groups.count, panel_width);
  if (parts.zeros) {
    groups.zeros =
        static_cast<std::uint8_t*>(checked(*parts.zeros, Dtype::uint8, groups.count, panel_width));
  }
  if (parts.factors) {
    groups.factors = static_cast<float*>(checked(*parts.factors, Dtype::float32, 1, panel_width));
  }
}

void Matrix::check_shape(Index expected_count, Index expected_out, Index expected_in) const {
  require(count == expected_count && out == expected_out && in == expected_in, name, " must be ",
          expected_count, " of [", expected_out, ", ", expected_in, "], not ", count, " of [", out,
          ", ", in, "]");
}

Paged::Paged(const Tensor& values, const std::optional<Tensor>& scales)
    : name(values.name),
      pages(values.shape[0]),
      heads(values.shape[1]),
      page_size(values.shape[2]),
      width(values.shape[3]),
      dtype(values.dtype),
      data(static_cast<char*>(values.data)) {
  require(values.rank == 4 && heads > 0 && page_size > 0 && width > 0, name,
          " must have shape [pages, heads, page_size, width]");
  this->scales =
      checked_scales(values, scales, {pages, heads, page_size, ceil_div(width, kScaleBlock)});
}

void Paged::check_shape(Index expected_heads, Index expected_width) const {
  require(heads == expected_heads && width == expected_width, name, " must have ", expected_heads,
          " heads of width ", expected_width, ", not ", heads, " of width ", width);
}

void Paged::check_same_pages(const Paged& other) const {
  require(pages == other.pages && page_size == other.page_size, name, " and ", other.name,
          " must have the same pages");
}

Angles::Angles(const Tensor& table, Index widest) : table_(table.view<float>({kAny, kAny})) {
  require(width() % 2 == 0 && width() <= widest, "table must have an even width of at most ",
          widest, ", not ", width());
}

TokenMap::TokenMap(const Tensor& positions, const Tensor& sequences, const Tensor& page_table,
                   Index tokens_per_entry)
    : positions(positions.list<std::int32_t>(kAny)),
      sequences(sequences.list<std::int32_t>(size())),
      tokens_per_entry(tokens_per_entry),
      page_table_(page_table) {
  page_table.check(Dtype::int32, {kAny, kAny});
  check_indices(this->sequences, page_table.shape[0], "sequences");
  require(tokens_per_entry > 0, "tokens_per_entry must be positive, not ", tokens_per_entry);
}

void TokenMap::check_pages(const Paged& cache, Index window) const {
  Index begin = 0, checked = 0;  // the columns [begin, checked) of the present row are good
  for (Index token = 0; token < size(); ++token) {
    const auto [first, count] = visible_columns(token, cache, window);
    const bool new_row = token > 0 && sequences[token] != sequences[token - 1];
    if (new_row || first < begin || first > checked) begin = checked = first;
    for (; checked < first + count; ++checked) check_page(token, checked, cache);
  }
}

void TokenMap::check_pages_of(Index token, const Paged& cache, Index window) const {
  const auto [first, count] = visible_columns(token, cache, window);
  for (Index column = first; column < first + count; ++column) check_page(token, column, cache);
}

Range TokenMap::visible_columns(Index token, const Paged& cache, Index window) const {
  const Index first = first_visible(token, window) / cache.page_size;
  const Index end = ceil_div(visible(token), cache.page_size);
  require(positions[token] >= 0 && end <= page_table_.shape[1], "positions holds ",
          positions[token], ", which is outside page_table");
  return {first, end - first};
}

void TokenMap::check_page(Index token, Index column, const Paged& cache) const {
  const Index page = pages(token)[column];
  require(page >= 0 && page < cache.pages, "page_table holds ", page, ", but ", cache.name, " has ",
          cache.pages, " pages");
}

void check_indices(const List<std::int32_t>& indices, Index limit, const char* name) {
  for (Index i = 0; i < indices.size; ++i) {
    require(indices[i] >= 0 && indices[i] < limit, name, " holds ", indices[i],
            ", which is outside [0, ", limit, ")");
  }
}

}  // namespace baton
