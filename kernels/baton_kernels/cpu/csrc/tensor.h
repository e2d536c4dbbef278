// Borrowed tensors, the checks that turn them into typed views, and the arrays that ops return.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <memory>
#include <sstream>
#include <stdexcept>

namespace baton {

using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

enum class Bf16 : std::uint16_t {};
enum class Half : std::uint16_t {};
enum class Fp8 : std::uint8_t {};  // e4m3fn

enum class Dtype { float32, float64, bfloat16, float8, uint8, int32, int64, float16, other };

template <class T>
inline constexpr Dtype kDtype = Dtype::other;
template <>
inline constexpr Dtype kDtype<float> = Dtype::float32;
template <>
inline constexpr Dtype kDtype<double> = Dtype::float64;
template <>
inline constexpr Dtype kDtype<Bf16> = Dtype::bfloat16;
template <>
inline constexpr Dtype kDtype<Fp8> = Dtype::float8;
template <>
inline constexpr Dtype kDtype<std::uint8_t> = Dtype::uint8;
template <>
inline constexpr Dtype kDtype<std::int32_t> = Dtype::int32;
template <>
inline constexpr Dtype kDtype<std::int64_t> = Dtype::int64;

// Of the three types in which weights and caches are held.
constexpr Index stored_size(Dtype dtype) {
  return dtype == Dtype::float32 ? 4 : dtype == Dtype::bfloat16 ? 2 : 1;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// Raises ValueError, with the parts as its message, unless the condition holds.
template <class... Parts>
void require(bool condition, Parts... parts) {
  if (!condition) fail(parts...);
}

constexpr int kMaxRank = 4;
constexpr Index kAny = -1;
using Extents = std::array<Index, kMaxRank>;
using Shape = std::initializer_list<Index>;

// A tensor whose last axis is dense.
template <class T>
struct View {
  T* data = nullptr;
  Extents shape{}, strides{};

  T* row(Index i, Index j = 0, Index k = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2];
  }
};

// A tensor of one axis, with any stride.
template <class T>
struct List {
  const T* data;
  Index size, stride;

  T operator[](Index i) const { return data[i * stride]; }
};

// An argument as it arrived. Its memory is reached through a check of its type and shape.
struct Tensor {
  const char* name;
  void* data;
  Dtype dtype;
  int rank;
  Extents shape, strides;

  Index size() const;
  void check(Dtype expected, Shape sizes) const;  // kAny matches every size
  void check_dense_rows() const;
  void check_contiguous(int first_axis = 0) const;
  void check_stored_type() const;

  template <class T>
  View<T> view(Shape sizes) const {
    check(kDtype<T>, sizes);
    check_dense_rows();
    return {static_cast<T*>(data), shape, strides};
  }

  template <class T>
  List<T> list(Index length) const {
    check(kDtype<T>, {length});
    return {static_cast<const T*>(data), shape[0], strides[0]};
  }
};

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<void, Free>;

// Uninitialised, aligned to a cache line, and on huge pages when large.
Memory allocate(Index bytes);

// A contiguous result. It is written at `place`, or else in memory that passes to the caller.
template <class T>
struct Array : View<T> {
  int rank = 0;
  Memory memory;

  Array(Shape sizes, void* place) {
    for (Index size : sizes) this->shape[rank++] = size;
    Index count = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      this->strides[axis] = count;
      require(!__builtin_mul_overflow(count, this->shape[axis], &count) && count < Index{1} << 48,
              "the result would be too large");
    }
    if (!place) memory = allocate(count * sizeof(T));
    this->data = static_cast<T*>(place ? place : memory.get());
  }
};

// Working memory that is kept between calls. Asking for more loses what it held.
class Buffer {
 public:
  template <class T>
  T* as(Index count) {
    const Index bytes = count * sizeof(T);
    if (bytes > capacity_) {
      memory_ = allocate(bytes + bytes / 4);
      capacity_ = bytes + bytes / 4;
    }
    return static_cast<T*>(memory_.get());
  }

 private:
  Memory memory_;
  Index capacity_ = 0;
};

}  // namespace baton
