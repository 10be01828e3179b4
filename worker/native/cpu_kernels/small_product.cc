#include "worker/native/cpu_kernels/small_product.h"

#include <algorithm>
#include <memory>

// NOLINTBEGIN(modernize-avoid-c-arrays): these arrays are registers.
namespace regatta {
namespace {

constexpr int64_t kColumnUnit = 16;
constexpr int64_t kMaxColumns = 1024;
// Rows of the left matrix stay in the first-level cache, and a block of the right matrix in the
// second.
constexpr int64_t kBlockRows = 24;
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockRightValues = 1 << 17;

// A block of the right matrix, cut into strips that are each read from start to end.
struct alignas(64) Strips {
  float values[kBlockRightValues];
};

// Computes `Rows` by `Vectors` registers of the result, from `row` on, in the columns of `strip`.
template <int Lanes, int Rows, int Vectors>
[[gnu::always_inline]] inline void Tile(const SmallProduct& product, int64_t row,
                                        const float* strip, float* out) {
  using Vector __attribute__((vector_size(Lanes * 4), aligned(4), may_alias)) = float;
  Vector sums[Rows][Vectors] = {};
  out += row * product.columns;
#pragma GCC unroll 8
  for (int64_t i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int64_t j = 0; j < Vectors; ++j) __builtin_prefetch(out + i * product.columns + j * Lanes);
  }
  const float* left = product.left + row * product.row_stride;
  // The rows of a later tile are fetched meanwhile.
  const bool transposed = product.row_stride == 1;
  const float* later = left + (transposed ? 32 : Rows * product.row_stride);
  const int64_t onward =
      transposed ? product.depth_stride : Rows * product.row_stride / product.depth;
  for (int64_t k = 0; k < product.depth; ++k) {
    __builtin_prefetch(later + k * onward, 0, 2);
    __builtin_prefetch(left + 8 * product.depth_stride);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const float factor = left[i * product.row_stride];
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j)
        sums[i][j] += factor * reinterpret_cast<const Vector*>(strip)[j];
    }
    left += product.depth_stride;
    strip += int64_t{Vectors} * Lanes;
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

// Computes the result's columns from `begin` to `end`.
template <int Lanes, int Vectors>
[[gnu::always_inline]] inline void Columns(const SmallProduct& product, int64_t begin, int64_t end,
                                           float* strips, float* out) {
  constexpr int64_t kWidth = int64_t{Lanes} * Vectors;
  for (int64_t k = 0; k < product.depth; ++k) {
    for (int64_t column = begin; column < end; column += kWidth) {
      __builtin_memcpy(strips + column * product.depth + k * kWidth,
                       product.right + k * product.columns + column, kWidth * sizeof(float));
    }
  }
  for (int64_t first = 0; first < product.rows; first += kBlockRows) {
    const int64_t last = std::min(product.rows, first + kBlockRows);
    for (int64_t column = begin; column < end; column += kWidth) {
      const float* strip = strips + column * product.depth;
      int64_t row = first;
      for (; row + 6 <= last; row += 6) Tile<Lanes, 6, Vectors>(product, row, strip, out + column);
      for (; row + 2 <= last; row += 2) Tile<Lanes, 2, Vectors>(product, row, strip, out + column);
      if (row < last) Tile<Lanes, 1, Vectors>(product, row, strip, out + column);
    }
  }
}

__attribute__((target("avx512f"))) void WriteWithAvx512(const SmallProduct product, float* strips,
                                                        float* out) {
  const int64_t wide = product.columns - product.columns % (4 * kColumnUnit);
  Columns<16, 4>(product, 0, wide, strips, out);
  Columns<16, 1>(product, wide, product.columns, strips, out);
}

__attribute__((target("avx2,fma"))) void WriteWithAvx2(const SmallProduct product, float* strips,
                                                       float* out) {
  Columns<8, 2>(product, 0, product.columns, strips, out);
}

}  // namespace

bool SmallProduct::SuitsColumns(int64_t columns) {
  return columns % kColumnUnit == 0 && columns > 0 && columns <= kMaxColumns;
}

bool SmallProduct::Applies() const {
  return SuitsColumns(columns) && depth > 0 && __builtin_cpu_supports("avx2") &&
         __builtin_cpu_supports("fma");
}

void SmallProduct::Write(float* out) const {
  const auto write = __builtin_cpu_supports("avx512f") ? WriteWithAvx512 : WriteWithAvx2;
  thread_local auto strips = std::make_unique<Strips>();
  const int64_t block_depth = std::min(kBlockDepth, kBlockRightValues / columns);
  for (int64_t k = 0; k < depth; k += block_depth) {
    SmallProduct block = *this;
    block.depth = std::min(block_depth, depth - k);
    block.left += k * depth_stride;
    block.right += k * columns;
    block.add = add || k > 0;
    write(block, strips->values, out);
  }
}

}  // namespace regatta
// NOLINTEND(modernize-avoid-c-arrays)
