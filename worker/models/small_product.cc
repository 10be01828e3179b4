#include "worker/models/small_product.h"

#include <algorithm>

// NOLINTBEGIN(modernize-avoid-c-arrays): these arrays are registers.
namespace regatta {
namespace {

constexpr int64_t kColumnUnit = 16;
constexpr int64_t kMaxColumns = 1024;
// A block of each matrix stays in the second-level cache.
constexpr int64_t kBlockRows = 96;
constexpr int64_t kBlockRightValues = 1 << 16;

// `Rows` by `Vectors` registers of the result, from (row, column) on.
template <bool Wide, int Rows, int Vectors>
[[gnu::always_inline]] inline void Tile(const SmallProduct& product, int64_t row, int64_t column,
                                        float* out) {
  constexpr int64_t kLanes = Wide ? 16 : 8;
  using Vector __attribute__((vector_size(kLanes * 4), aligned(4), may_alias)) = float;
  Vector sums[Rows][Vectors] = {};
  out += row * product.columns + column;
  for (int i = 0; i < Rows; ++i) {
    for (int j = 0; j < Vectors; ++j) __builtin_prefetch(out + i * product.columns + j * kLanes);
  }
  const float* left = product.left + row * product.row_stride;
  const float* right = product.right + column;
  for (int64_t k = 0; k < product.depth; ++k) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const float factor = left[i * product.row_stride];
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j)
        sums[i][j] += factor * reinterpret_cast<const Vector*>(right)[j];
    }
    left += product.depth_stride;
    right += product.columns;
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      Vector& result = reinterpret_cast<Vector*>(out + i * product.columns)[j];
      result = product.add ? result + sums[i][j] : sums[i][j];
    }
  }
}

template <bool Wide, int Rows, int Vectors>
[[gnu::always_inline]] inline void Strip(const SmallProduct& product, int64_t column, float* out) {
  int64_t row = 0;
  for (; row + Rows <= product.rows; row += Rows)
    Tile<Wide, Rows, Vectors>(product, row, column, out);
  for (; row < product.rows; ++row) Tile<Wide, 1, Vectors>(product, row, column, out);
}

__attribute__((target("avx512f"))) void WriteWithAvx512(const SmallProduct product, float* out) {
  int64_t column = 0;
  for (; column + 4 * kColumnUnit <= product.columns; column += 4 * kColumnUnit)
    Strip<true, 4, 4>(product, column, out);
  for (; column < product.columns; column += kColumnUnit) Strip<true, 8, 1>(product, column, out);
}

__attribute__((target("avx2,fma"))) void WriteWithAvx2(const SmallProduct product, float* out) {
  for (int64_t column = 0; column < product.columns; column += kColumnUnit)
    Strip<false, 6, 2>(product, column, out);
}

}  // namespace

bool SmallProduct::Applies() const {
  return columns % kColumnUnit == 0 && columns > 0 && columns <= kMaxColumns && depth > 0 &&
         __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

void SmallProduct::Write(float* out) const {
  const auto write = __builtin_cpu_supports("avx512f") ? WriteWithAvx512 : WriteWithAvx2;
  const int64_t block_depth = kBlockRightValues / columns;
  for (int64_t k = 0; k < depth; k += block_depth) {
    for (int64_t row = 0; row < rows; row += kBlockRows) {
      SmallProduct block = *this;
      block.rows = std::min(kBlockRows, rows - row);
      block.depth = std::min(block_depth, depth - k);
      block.left += row * row_stride + k * depth_stride;
      block.right += k * columns;
      block.add = add || k > 0;
      write(block, out + row * columns);
    }
  }
}

}  // namespace regatta
// NOLINTEND(modernize-avoid-c-arrays)
