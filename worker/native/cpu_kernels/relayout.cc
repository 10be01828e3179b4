#include "worker/native/cpu_kernels/relayout.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <xmmintrin.h>

#include <algorithm>
#include <array>
#include <optional>

namespace regatta {
namespace {

// Contiguous matrices, one after another.
struct Stack {
  int64_t count;
  int64_t rows;
  int64_t columns;
};

// The rows of a large matrix compete for a few places in the cache. So a tile goes through a
// buffer, and each line of either matrix is visited once.
constexpr int64_t kTile = 64;
using Tile = std::array<float, kTile * kTile>;

void ReadTransposed(const float* from, int64_t stride, int64_t rows, int64_t columns, Tile& tile) {
  const int64_t whole_rows = rows - rows % 4;
  const int64_t whole_columns = columns - columns % 4;
  for (int64_t row = 0; row < whole_rows; row += 4) {
    for (int64_t column = 0; column < whole_columns; column += 4) {
      const float* corner = from + row * stride + column;
      __m128 a = _mm_loadu_ps(corner);
      __m128 b = _mm_loadu_ps(corner + stride);
      __m128 c = _mm_loadu_ps(corner + 2 * stride);
      __m128 d = _mm_loadu_ps(corner + 3 * stride);
      _MM_TRANSPOSE4_PS(a, b, c, d);
      float* to = &tile[column * kTile + row];
      _mm_storeu_ps(to, a);
      _mm_storeu_ps(to + kTile, b);
      _mm_storeu_ps(to + 2 * kTile, c);
      _mm_storeu_ps(to + 3 * kTile, d);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column)
      tile[column * kTile + row] = from[row * stride + column];
  }
}

void Transpose(const float* from, int64_t rows, int64_t columns, float* to, Tile& tile) {
  for (int64_t row = 0; row < rows; row += kTile) {
    const int64_t height = std::min(kTile, rows - row);
    for (int64_t column = 0; column < columns; column += kTile) {
      const int64_t width = std::min(kTile, columns - column);
      ReadTransposed(from + row * columns + column, columns, height, width, tile);
      for (int64_t i = 0; i < width; ++i)
        std::copy_n(&tile[i * kTile], height, to + (column + i) * rows + row);
    }
  }
}

// The matrices that `from` holds in memory, if transposing each of them gives the layout of `into`.
std::optional<Stack> AsTransposition(const at::Tensor& into, const at::Tensor& from) {
  const auto plain = [](const at::Tensor& t) {
    return t.is_cpu() && t.scalar_type() == at::kFloat;
  };
  if (!plain(into) || !plain(from) || into.sizes() != from.sizes() ||
      into.is_contiguous() == from.is_contiguous()) {
    return std::nullopt;
  }
  const at::Tensor& other = from.is_contiguous() ? into : from;
  Stack stack{};
  if (other.dim() == 2 && other.t().is_contiguous()) {
    stack = {1, other.size(0), other.size(1)};
  } else if (other.is_contiguous(at::MemoryFormat::ChannelsLast)) {
    stack = {other.size(0), other.size(1), other.size(2) * other.size(3)};
  } else {
    return std::nullopt;
  }
  if (into.is_contiguous()) std::swap(stack.rows, stack.columns);
  return stack;
}

}  // namespace

void CopyInto(const at::Tensor& into, const at::Tensor& from) {
  const c10::NoGradGuard no_grad;
  const std::optional<Stack> stack = AsTransposition(into, from);
  if (!stack) {
    into.copy_(from);
    return;
  }
  const int64_t values = stack->rows * stack->columns;
  alignas(64) Tile tile{};
  for (int64_t i = 0; i < stack->count; ++i) {
    Transpose(from.data_ptr<float>() + i * values, stack->rows, stack->columns,
              into.data_ptr<float>() + i * values, tile);
  }
  into.unsafeGetTensorImpl()->bump_version();
}

at::Tensor LaidOut(const at::Tensor& tensor, at::MemoryFormat format) {
  if (tensor.is_contiguous(format)) return tensor.detach();
  at::Tensor copy = at::empty(tensor.sizes(), tensor.options(), format);
  CopyInto(copy, tensor);
  return copy;
}

}  // namespace regatta
