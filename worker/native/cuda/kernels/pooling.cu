#include <cmath>

#include "worker/native/cuda/kernels/row_sums.h"

namespace regatta::kernels {
namespace {

using Winners = Packed<uint8_t, kPack>;
// Stands in place of a winner where ReLU has made the output zero.
constexpr uint8_t kStopped = 255;

struct Pixel {
  int image;
  int y;
  int x;
};

__device__ Pixel PixelAt(unsigned number, unsigned height, unsigned width) {
  return {static_cast<int>(number / width / height), static_cast<int>(number / width % height),
          static_cast<int>(number % width)};
}

__device__ Winners WinnersAt(const Pooling& pooling, int64_t pack) {
  return reinterpret_cast<const Winners*>(pooling.winners)[pack];
}

}  // namespace

void PoolForward(const Pooling& pooling, const void* x, const float* bias, void* out) {
  const unsigned packs = pooling.channels / kPack;
  const int padding = pooling.window - 2;
  ForEach(pooling.Pixels() * packs, [=] __device__(unsigned i) {
    const Pixel at =
        PixelAt(i / packs, pooling.Pooled(pooling.height), pooling.Pooled(pooling.width));
    Floats best;
    for (float& value : best) value = -INFINITY;
    Winners winners{};
    for (int place = 0; place < 9; ++place) {
      const int y = 2 * at.y - padding + place / 3;
      const int column = 2 * at.x - padding + place % 3;
      if (place / 3 >= pooling.window || y < 0 || y >= pooling.height) continue;
      if (place % 3 >= pooling.window || column < 0 || column >= pooling.width) continue;
      const int64_t pixel = (int64_t{at.image} * pooling.height + y) * pooling.width + column;
      const Floats values = Load(x, pixel * packs + i % packs);
      // As in ATen, the first of equals wins, and so does a NaN.
      for (int k = 0; k < kPack; ++k) {
        if (values[k] <= best[k] || std::isnan(best[k])) continue;
        best[k] = values[k];
        winners[k] = static_cast<uint8_t>(place);
      }
    }
    if (bias != nullptr) {
      const Floats added = Load(bias, i % packs);
      for (int k = 0; k < kPack; ++k) {
        best[k] = Relu(best[k] + added[k]);
        if (best[k] == 0) winners[k] = kStopped;
      }
    }
    Store(out, i, best);
    reinterpret_cast<Winners*>(pooling.winners)[i] = winners;
  });
}

// Each input looks at the up to four windows that hold it, so no two threads write one place.
void PoolBackward(const Pooling& pooling, const void* gradient, void* x_gradient) {
  const unsigned packs = pooling.channels / kPack;
  const int padding = pooling.window - 2;
  const int height = pooling.Pooled(pooling.height);
  const int width = pooling.Pooled(pooling.width);
  const int64_t pixels = int64_t{pooling.images} * pooling.height * pooling.width;
  ForEach(pixels * packs, [=] __device__(unsigned i) {
    const Pixel at = PixelAt(i / packs, pooling.height, pooling.width);
    Floats sum{};
    for (int y = at.y / 2; y <= (at.y + padding) / 2 && y < height; ++y) {
      for (int x = at.x / 2; x <= (at.x + padding) / 2 && x < width; ++x) {
        const int64_t pack = ((int64_t{at.image} * height + y) * width + x) * packs + i % packs;
        const auto place =
            static_cast<uint8_t>((at.y + padding - 2 * y) * 3 + at.x + padding - 2 * x);
        const Winners winners = WinnersAt(pooling, pack);
        const Floats values = Load(gradient, pack);
        for (int k = 0; k < kPack; ++k) sum[k] += winners[k] == place ? values[k] : 0;
      }
    }
    Store(x_gradient, i, sum);
  });
}

void PoolBiasBackward(const Pooling& pooling, const void* gradient, float* scratch,
                      float* bias_gradient) {
  SumOverRows<1>(
      pooling.Pixels(), pooling.channels, scratch,
      [=] __device__(int64_t pack, int, std::array<Floats, 1>& sums) {
        const Winners winners = WinnersAt(pooling, pack);
        const Floats values = Load(gradient, pack);
        for (int k = 0; k < kPack; ++k) sums[0][k] += winners[k] == kStopped ? 0 : values[k];
      },
      [=] __device__(int column, std::array<float, 1> sum) { bias_gradient[column] = sum[0]; });
}

}  // namespace regatta::kernels
