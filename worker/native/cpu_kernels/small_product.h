// A matrix product for one thread, with rows on the right that are short enough to be cached. BLAS
// first copies both matrices into blocks, which for such shapes costs a quarter of the time or
// more. This copies only the right.
#pragma once

#include <cstdint>

namespace regatta {

// out[rows][columns] = left[rows][depth] * right[depth][columns]. Only `left` may have other
// strides than those.
struct SmallProduct {
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  const float* left = nullptr;
  int64_t row_stride = 0;
  int64_t depth_stride = 0;
  const float* right = nullptr;
  // To what `out` holds.
  bool add = false;

  static bool SuitsColumns(int64_t columns);
  // Whether this processor and these sizes suit it.
  bool Applies() const;
  // Sums run in the order of `depth`, so AVX2 and AVX-512 give the same bytes.
  void Write(float* out) const;
};

}  // namespace regatta
