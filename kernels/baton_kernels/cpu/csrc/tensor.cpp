#include "tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <string>

namespace baton {
namespace {

const char* describe(Dtype dtype) {
  constexpr const char* kNames[] = {"float32", "float64", "bfloat16", "float8_e4m3fn",
                                    "uint8",   "int32",   "int64",    "float16",
                                    "another type"};
  return kNames[static_cast<int>(dtype)];
}

std::string describe(const Index* sizes, int rank) {
  std::string text = "[";
  for (int axis = 0; axis < rank; ++axis) {
    text += (axis ? ", " : "") + (sizes[axis] == kAny ? "*" : std::to_string(sizes[axis]));
  }
  return text + "]";
}

}  // namespace

Index Tensor::size() const {
  Index count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

void Tensor::check(Dtype expected, Shape sizes) const {
  if (dtype != expected) fail(name, " must be ", describe(expected), ", not ", describe(dtype));
  const auto matches = [](Index wanted, Index size) { return wanted == kAny || wanted == size; };
  if (!std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.begin() + rank, matches)) {
    fail(name, " must have shape ", describe(sizes.begin(), sizes.size()), ", not ",
         describe(shape.data(), rank));
  }
}

void Tensor::check_dense_rows() const {
  require(strides[rank - 1] == 1 || shape[rank - 1] == 1 || size() == 0, "the last axis of ", name,
          " must be dense");
}

void Tensor::check_contiguous(int first_axis) const {
  Index stride = 1;
  for (int axis = rank - 1; axis >= first_axis; stride *= shape[axis--]) {
    require(strides[axis] == stride || shape[axis] == 1 || size() == 0, name,
            " must be contiguous");
  }
}

void Tensor::check_stored_type() const {
  require(dtype == Dtype::float32 || dtype == Dtype::bfloat16 || dtype == Dtype::float8, name,
          " must be float32, bfloat16 or float8_e4m3fn, not ", describe(dtype));
}

Memory allocate(Index bytes) {
  constexpr Index kLine = 64, kHugePage = 2 << 20;
  const Index alignment = bytes >= 2 * kHugePage ? kHugePage : kLine;
  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, std::max(bytes, kLine)) != 0) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (alignment == kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return Memory(memory);
}

}  // namespace baton
