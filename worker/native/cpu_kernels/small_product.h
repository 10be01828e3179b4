// A matrix product for one thread, where the right matrix's rows are short enough to be cached.
// BLAS first copies both matrices into blocks, which for such shapes costs a quarter of the time or
// more. This product copies only the right matrix.
#pragma once

#include <cstdint>

namespace regatta {

// out[rows][columns] = left[rows][depth] * right[depth][columns]. `out` and `right` are contiguous,
// while `left` may have any strides.
struct SmallProduct {
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  const float* left = nullptr;
  int64_t row_stride = 0;
  int64_t depth_stride = 0;
  const float* right = nullptr;
  // Whether the product is added to what `out` holds.
  bool add = false;

  static bool SuitsColumns(int64_t columns);
  // Whether this processor and these sizes suit the kernel.
  bool Applies() const;
  // Sums run in the order of `depth`, so AVX2 and AVX-512 give the same bytes.
  void Write(float* out) const;
};

}  // namespace regatta
