// Tensors to and from PyTorch, through DLPack's C exchange API: no copy, and no torch to build.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <tuple>

#include "tensor.h"

namespace baton {

// Finds the API. Called once, when the module is imported.
void connect_to_torch();

// Valid while the object lives. `name` is what error messages call it.
Tensor borrow(nanobind::handle tensor, const char* name);

inline std::optional<Tensor> borrow_optional(nanobind::handle tensor, const char* name) {
  return tensor.is_none() ? std::nullopt : std::optional(borrow(tensor, name));
}

nanobind::object publish(Memory memory, Dtype dtype, int rank, const Extents& shape,
                         const Extents& strides);

template <class T>
nanobind::object publish(Array<T>&& array) {
  return publish(std::move(array.memory), kDtype<T>, array.rank, array.shape, array.strides);
}

template <class... T>
nanobind::object publish(std::tuple<Array<T>...>&& arrays) {
  return std::apply([](auto&... each) { return nanobind::make_tuple(publish(std::move(each))...); },
                    arrays);
}

}  // namespace baton
