// Reads the dataclasses of operands.py. They are frozen, so their tensors outlive a call.
#pragma once

#include <nanobind/nanobind.h>

#include "ops/context.h"
#include "python/exchange.h"

namespace baton {

namespace nb = nanobind;
using nb::handle;

inline GroupedParts grouped_parts(handle object, const char* name) {
  const nb::str text(object.attr("code"));
  const std::string_view code = text.c_str();
  require(code == "int4" || code == "int8" || code == "fp4", name, " has an unknown code");
  return {code == "int4"   ? Code::int4
          : code == "int8" ? Code::int8
                           : Code::fp4,
          nb::cast<Index>(object.attr("group")),
          borrow(object.attr("codes"), name),
          borrow(object.attr("scales"), "scales"),
          borrow_optional(object.attr("zeros"), "zeros"),
          borrow_optional(object.attr("factors"), "factors")};
}

inline Matrix matrix(const Context& context, handle object, const char* name) {
  const auto shape = nb::cast<nb::tuple>(object.attr("shape"));
  const std::size_t rank = shape.size();
  require(rank == 2 || rank == 3, name, " must be a matrix or a stack of matrices");
  const Index count = rank == 3 ? nb::cast<Index>(shape[0]) : 1;
  const Index out = nb::cast<Index>(shape[rank - 2]), in = nb::cast<Index>(shape[rank - 1]);
  const Index panel_width = context.kernels.panel_width;
  if (const nb::object grouped = object.attr("grouped"); !grouped.is_none()) {
    return {count, out, in, panel_width, grouped_parts(grouped, name)};
  }
  return {count, out, in, panel_width, borrow(object.attr("data"), name),
          borrow_optional(object.attr("scales"), "scales")};
}

inline Paged paged(handle object, const char* name) {
  return {borrow(object.attr("values"), name), borrow_optional(object.attr("scales"), "scales")};
}

inline Tensor field(handle object, const char* name) { return borrow(object.attr(name), name); }

inline TokenMap token_map(handle object) {
  return {field(object, "positions"), field(object, "sequences"), field(object, "page_table"),
          nb::cast<Index>(object.attr("tokens_per_entry"))};
}

inline Entries entries(handle object) {
  return {paged(object.attr("plain"), "plain"), paged(object.attr("rotated"), "rotated"),
          token_map(object.attr("tokens"))};
}

inline std::optional<Entries> optional_entries(handle object) {
  if (object.is_none()) return std::nullopt;
  return entries(object);
}

inline Norm norm(handle object) {
  return {field(object, "weight"), borrow_optional(object.attr("bias"), "bias"),
          nb::cast<float>(object.attr("eps"))};
}

inline std::optional<Norm> optional_norm(handle object) {
  if (object.is_none()) return std::nullopt;
  return norm(object);
}

inline Compression compression(handle object) {
  std::vector<Paged> caches;
  for (const handle cache : object.attr("caches")) caches.push_back(paged(cache, "caches"));
  return {paged(object.attr("states"), "states"), field(object, "bias"), norm(object.attr("norm")),
          caches};
}

inline HyperWeights hyper_weights(handle object) {
  return {field(object, "fn"), field(object, "scale"), field(object, "base"),
          nb::cast<float>(object.attr("eps")), nb::cast<Index>(object.attr("iterations"))};
}

inline std::optional<Rotation> optional_rotation(handle object) {
  if (object.is_none()) return std::nullopt;
  return Rotation{field(object, "positions"), field(object, "table"),
                  nb::cast<bool>(object.attr("interleaved"))};
}

inline SamplingRows sampling_rows(handle object) {
  const auto temperature = field(object, "temperature").list<float>(kAny);
  return {temperature, field(object, "top_p").list<float>(temperature.size),
          field(object, "min_p").list<float>(temperature.size),
          field(object, "top_k").list<std::int32_t>(temperature.size),
          field(object, "noise_keys").list<std::int64_t>(temperature.size)};
}

}  // namespace baton
