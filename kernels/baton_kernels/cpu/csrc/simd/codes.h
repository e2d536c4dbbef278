// Panels of integer and FP4 codes (see Matrix): packing them, and reading their levels and scales.
#pragma once

namespace baton::BATON_ISA {

// Calls visit(code), with the code as a constant.
template <class Visit>
BATON_INLINE void with_code(Code code, const Visit& visit) {
  if (code == Code::int4) visit(std::integral_constant<Code, Code::int4>());
  if (code == Code::int8) visit(std::integral_constant<Code, Code::int8>());
  if (code == Code::fp4) visit(std::integral_constant<Code, Code::fp4>());
}

// Exchanges the bits of `mask` with those that are `distance` above them.
BATON_INLINE Words swap_bits(Words x, std::uint32_t mask, int distance) {
  const Words difference = (x ^ x >> distance) & mask;
  return x ^ difference ^ difference << distance;
}

inline void pack_codes(const Matrix& matrix, Index index, Index panel,
                       std::span<const void* const> rows) {
  std::uint32_t* words = matrix.panel_codes(index, panel);
  panel_from_rows(rows.data(), rows.size(), matrix.steps, reinterpret_cast<float*>(words));
  for (Index i = 0; i < matrix.steps * kPanelWidth; i += kLanes) {
    const Words bytes = swap_bits(read<Words>(words + i), 0x0000FF00, 8);
    write(words + i, matrix.code == Code::int8 ? bytes : swap_bits(bytes, 0x00F000F0, 4));
  }
}

// The unsigned levels of the first or second half of a step's inputs, as bytes or as byte pairs.
template <Code kCode, int kWhich>
BATON_INLINE Words load_levels(const std::uint32_t* step) {
  const Words words = read<Words>(step);
  if (kCode == Code::int8) {
    using Pairs = std::uint16_t __attribute__((vector_size(sizeof words)));
    return kWhich == 0 ? words & 0x00FF00FF : Words(Pairs(words) >> 8);
  }
  const Words codes = words >> 4 * kWhich & 0x0F0F0F0F;
  return kCode == Code::fp4 ? fp4_levels(codes) : codes;
}

BATON_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Walks along the groups of one panel.
template <Code kCode>
class GroupCursor {
 public:
  BATON_INLINE GroupCursor(const Matrix& matrix, Index index, Index panel)
      : groups_(matrix.groups),
        panel_(index * matrix.panels + panel),
        at_(panel_ * groups_.count * kPanelWidth),
        blocks_left_(groups_.blocks) {}

  BATON_INLINE void next_block() {
    if (--blocks_left_ > 0) return;
    blocks_left_ = groups_.blocks;
    at_ += kPanelWidth;
  }

  BATON_INLINE Across<Floats> scales() const {
    if (groups_.scale_dtype == Dtype::bfloat16) [[likely]]
      return scales_as<Bf16>();
    if (groups_.scale_dtype == Dtype::float16) return scales_as<Half>();
    if (groups_.scale_dtype == Dtype::float8) return scales_as<Fp8>();
    if (groups_.scale_dtype == Dtype::float32) return scales_as<float>();
    const auto* exponents = fetched(static_cast<const std::uint8_t*>(groups_.scales));
    return {Floats(extend(exponents) << 23), Floats(extend(exponents + kLanes) << 23)};
  }

  // In the unit of `load_levels`, and negated.
  BATON_INLINE Across<Floats> offsets() const {
    constexpr float kDefault = kCode == Code::int4 ? 8 : kCode == Code::int8 ? 128 : kFp4Zero;
    if (kCode == Code::fp4 || !groups_.zeros) return {splat(-kDefault), splat(-kDefault)};
    constexpr float kUnit = kCode == Code::int4 ? -1.0f / 16 : -1;
    const std::uint8_t* zeros = fetched(groups_.zeros);
    return {to_floats(Ints(extend(zeros))) * kUnit,
            to_floats(Ints(extend(zeros + kLanes))) * kUnit};
  }

  // What multiplies a whole row, with the units in which levels and scales were read.
  BATON_INLINE Across<Floats> factors() const {
    const float level_unit = kCode == Code::fp4 ? 0.5f : 1;
    const float unit = level_unit * (groups_.scale_dtype == Dtype::float8 ? kFp8Unit : 1);
    if (!groups_.factors) return {splat(unit), splat(unit)};
    const float* own = groups_.factors + panel_ * kPanelWidth;
    return {load(own) * unit, load(own + kLanes) * unit};
  }

 private:
  template <class T>
  BATON_INLINE const T* fetched(const T* array) const {
    constexpr Index kGroupsAhead = 16;
    __builtin_prefetch(array + at_ + kGroupsAhead * kPanelWidth);
    return array + at_;
  }

  template <class T>
  BATON_INLINE Across<Floats> scales_as() const {
    const T* own = fetched(static_cast<const T*>(groups_.scales));
    return {load(own), load(own + kLanes)};
  }

  const Groups groups_;
  const Index panel_;
  Index at_, blocks_left_;
};

template <Code kCode>
void dequantise_as(const Matrix& matrix, Index index, Index panel, float* out) {
  constexpr int kHalf = word_inputs(kCode) / 2, kBits = 32 / kHalf;
  const std::uint32_t* step = matrix.panel_codes(index, panel);
  GroupCursor<kCode> group(matrix, index, panel);
  const Across<Floats> factors = group.factors();
  for (Index block = 0; block < matrix.blocks; ++block, group.next_block()) {
    const Across<Floats> scales = group.scales(), offsets = group.offsets();
    const auto emit = [&](Words low, Words high) {
      for (int shift = 0; shift < 32; shift += kBits, out += kPanelWidth) {
        const Floats first = to_floats(Ints(low >> shift & 0xFF)) + offsets.low;
        const Floats second = to_floats(Ints(high >> shift & 0xFF)) + offsets.high;
        store(out, first * scales.low * factors.low);
        store(out + kLanes, second * scales.high * factors.high);
      }
    };
    for (int i = 0; i < block_inputs(kCode); i += word_inputs(kCode), step += kPanelWidth) {
      emit(load_levels<kCode, 0>(step), load_levels<kCode, 0>(step + kLanes));
      emit(load_levels<kCode, 1>(step), load_levels<kCode, 1>(step + kLanes));
    }
  }
}

inline void dequantise(const Matrix& matrix, Index index, Index panel, float* out) {
  with_code(matrix.code, [&](auto code) { dequantise_as<code>(matrix, index, panel, out); });
}

}  // namespace baton::BATON_ISA
