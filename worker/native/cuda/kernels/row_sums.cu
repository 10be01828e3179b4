#include "worker/native/cuda/kernels/row_sums.h"

namespace regatta::kernels {

// No kernel takes more than two sums of a column.
int64_t ScratchValues(int64_t rows, int width) {
  return int64_t{2} * PartsFor(rows, width) * width;
}

void SumRows(const void* x, int64_t rows, int width, float* scratch, float* sums) {
  SumOverRows<1>(
      rows, width, scratch,
      [=] __device__(int64_t pack, int, std::array<Floats, 1>& totals) {
        const Floats values = Load(x, pack);
        for (int k = 0; k < kPack; ++k) totals[0][k] += values[k];
      },
      [=] __device__(int column, std::array<float, 1> total) { sums[column] = total[0]; });
}

}  // namespace regatta::kernels
