// Finding a block of keys in the paged cache, and reading their rows.
#pragma once

namespace baton::BATON_ISA {

// Where one sequence's keys are, for one head of caches that have the same pages.
struct KeySource {
  const Paged& cache;
  List<std::int32_t> pages;
  Index head;
  const std::int32_t* positions;  // or null for 0, 1, 2, ...
  Index begin, end;               // of the keys that may be read
};

struct KeyBlock {
  Index indices[kKeyBlock];  // rows of the cache
  Index count;

  // The keys from `first` to the next multiple of kKeyBlock.
  void locate(const KeySource& source, Index first) {
    count = std::clamp<Index>(source.end - first, 0, kKeyBlock - first % kKeyBlock);
    const std::int32_t* positions = source.positions;
    const Index page_size = source.cache.page_size;
    Index page_end = 0, origin = 0;  // a position before page_end is in the row origin + position
    for (Index i = 0, size = count; i < size; ++i) {
      // A key before `begin` may be NaN, which a weight of 0 would not cancel: `begin` stands in.
      const Index position = positions ? positions[first + i] : std::max(first + i, source.begin);
      if (position >= page_end) {
        const Index page = position / page_size;
        origin = source.cache.row_at(source.pages[page], source.head, -page * page_size);
        page_end = (page + 1) * page_size;
      }
      indices[i] = origin + position;
    }
  }

  // Points `rows` at the keys as Stored: in the cache if it holds that type, or else in `spare`.
  template <class Stored>
  void read_rows(const Paged& cache, Buffer& spare, const void** __restrict rows) const {
    for (Index i = 0; i < count; ++i) rows[i] = cache.values_of(indices[i]);
    if (cache.dtype == kDtype<Stored>) return;
    const Index width = cache.width, stride = padded_stride<Stored>(width);
    Stored* copy = spare.as<Stored>(kKeyBlock * stride);
    for (Index i = 0; i < count; rows[i++] = copy, copy += stride) {
      if (cache.dtype == Dtype::float32) {
        convert(static_cast<const float*>(rows[i]), width, 1, copy);
      } else if (cache.dtype == Dtype::bfloat16) {
        convert(static_cast<const Bf16*>(rows[i]), width, 1, copy);
      } else {
        const float* scale = cache.scales_of(indices[i]);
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
  Lookahead(const KeyBlock& block, std::span<const Paged* const> caches, Index turns)
      : block_(block), caches_(caches), quota_(ceil_div(block.count, turns)) {}

  void take_turn() {
    if (next_ == block_.count) return;
    const Index end = std::min(next_ + quota_, block_.count);
    for (const Paged* cache : caches_) {
      const Index bytes = cache->row_bytes();
      for (Index i = next_; i < end; ++i) {
        prefetch(cache->values_of(block_.indices[i]), bytes);
        if (cache->scales) prefetch(cache->scales_of(block_.indices[i]));
      }
    }
    next_ = end;
  }

 private:
  const KeyBlock& block_;
  std::span<const Paged* const> caches_;
  Index quota_, next_ = 0;
};

}  // namespace baton::BATON_ISA
