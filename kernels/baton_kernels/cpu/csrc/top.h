// Choosing the highest scores. Ties go to the lowest index, and NaN ranks with −∞.
#pragma once

#include "tensor.h"

namespace baton {

// The indices of the `count` highest of `size` scores, best first. Suits a small count.
void rank_top(const float* scores, Index size, Index count, std::int32_t* indices);

// The same indices in ascending order, in linear time. Needs 0 < count ≤ size.
void select_top(const float* scores, Index size, Index count, std::int32_t* indices, Buffer& spare);

}  // namespace baton
