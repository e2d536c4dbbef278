// Finding a block of keys in the paged cache, and reading their rows.
#pragma once

namespace baton::BATON_ISA {

struct KeyBlock {
  Slot slots[kKeyBlock];
  Index count;

  // Takes up to kKeyBlock of the keys [first, end) of `positions`, or of 0, 1, 2, ... if it is
  // null.
  void locate(const std::int32_t* pages, Index page_size, const std::int32_t* positions,
              Index first, Index end) {
    count = std::clamp<Index>(end - first, 0, kKeyBlock);
    Index page = 0;
    for (Index i = 0; i < count; ++i) {
      const Index position = positions ? positions[first + i] : first + i;
      if (position >= (page + 1) * page_size) page = position / page_size;
      slots[i] = {pages[page], std::int32_t(position - page * page_size)};
    }
  }

  // Points `rows` at the keys as Stored: in the cache if it holds that type, or else in `spare`.
  template <class Stored>
  void read_rows(const Paged& cache, Index head, Buffer& spare, const void** rows) const {
    for (Index i = 0; i < count; ++i) rows[i] = cache.row(slots[i], head);
    if (cache.dtype == kDtype<Stored>) return;
    const Index width = cache.width, stride = padded_stride<Stored>(width);
    Stored* copy = spare.as<Stored>(kKeyBlock * stride);
    for (Index i = 0; i < count; rows[i++] = copy, copy += stride) {
      if (cache.dtype == Dtype::float32) {
        convert(static_cast<const float*>(rows[i]), width, 1, copy);
      } else if (cache.dtype == Dtype::bfloat16) {
        convert(static_cast<const Bf16*>(rows[i]), width, 1, copy);
      } else {
        const float* scale = cache.row_scales(slots[i], head);
        for (Index k = 0; k < width; k += kScaleBlock, ++scale) {
          convert(static_cast<const Fp8*>(rows[i]) + k, std::min(kScaleBlock, width - k),
                  *scale * kFp8Unit, copy + k);
        }
      }
    }
  }
};

// Requests the next block's rows a few at a time, between the tiles that work on the present one.
class Lookahead {
 public:
  Lookahead(const KeyBlock& block, std::span<const Paged* const> caches, Index head, Index turns)
      : block_(block), caches_(caches), head_(head), quota_(ceil_div(block.count, turns)) {}

  void take_turn() {
    const Index end = std::min(next_ + quota_, block_.count);
    for (const Paged* cache : caches_) {
      const Index bytes = cache->row_bytes();
      for (Index i = next_; i < end; ++i) {
        const char* row = static_cast<const char*>(cache->row(block_.slots[i], head_));
        for (Index byte = 0; byte < bytes; byte += kLine) __builtin_prefetch(row + byte, 0, 2);
        if (cache->scales) __builtin_prefetch(cache->row_scales(block_.slots[i], head_), 0, 2);
      }
    }
    next_ = end;
  }

 private:
  const KeyBlock& block_;
  std::span<const Paged* const> caches_;
  Index head_, quota_, next_ = 0;
};

}  // namespace baton::BATON_ISA
