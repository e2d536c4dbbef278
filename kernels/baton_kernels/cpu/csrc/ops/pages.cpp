// Copying whole pages between a cache and a buffer, for the hand-off.
#include "ops/ops.h"

namespace baton {
namespace {

// Calls copy(bytes in the cache, bytes in the buffer, size) for each head of each page.
template <class Copy>
void pair_pages(Context& context, const Tensor& cache, const Tensor& pages, const Tensor& buffer,
                const Copy& copy) {
  const auto held = cache.view<std::uint8_t>({kAny, kAny, kAny, kAny});
  const auto ids = pages.list<std::int32_t>(kAny);
  const Index heads = held.shape[1], slots = held.shape[2], bytes = slots * held.shape[3];
  const auto packed = buffer.view<std::uint8_t>({ids.size, heads, slots, held.shape[3]});
  cache.check_contiguous(2);
  buffer.check_contiguous(2);
  check_indices(ids, held.shape[0], "pages");
  context.for_rows(ids.size, heads * bytes / 4, [&](Index i, Scratch&) {
    for (Index head = 0; head < heads; ++head) {
      copy(held.row(ids[i], head), packed.row(i, head), bytes);
    }
  });
}

}  // namespace

void gather_pages(Context& context, const Tensor& source, const Tensor& pages, const Tensor& out) {
  pair_pages(context, source, pages, out,
             [](auto* held, auto* packed, Index size) { std::copy_n(held, size, packed); });
}

void scatter_pages(Context& context, const Tensor& target, const Tensor& pages,
                   const Tensor& data) {
  pair_pages(context, target, pages, data,
             [](auto* held, auto* packed, Index size) { std::copy_n(packed, size, held); });
}

}  // namespace baton
