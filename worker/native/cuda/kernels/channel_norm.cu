// BatchNorm with the addition and the ReLU that follow it. Both forward and backward, one pass
// takes the channels' sums, and a second one applies a few factors for each channel.
#include "worker/native/cuda/kernels/row_sums.h"

namespace regatta::kernels {
namespace {

// The gradient before the ReLU.
__device__ Floats LoadPassed(const ChannelNorm& norm, const void* gradient, int64_t pack) {
  Floats values = Load(gradient, pack);
  const unsigned bits = norm.passed == nullptr ? ~0U : norm.passed[pack];
  for (int k = 0; k < kPack; ++k) values[k] = (bits >> k & 1) != 0 ? values[k] : 0;
  return values;
}

}  // namespace

void ChannelNormForward(const ChannelNorm& norm, const void* x, const float* shift, float epsilon,
                        const RunningStatistics& running, const void* shortcut, void* out) {
  const auto rows = static_cast<float>(norm.rows);
  // Values are measured from the first row, so that the variance is not lost beside a large mean.
  const auto moments = [=] __device__(int64_t pack, int column, std::array<Floats, 2>& sums) {
    const Floats origin = Load(x, column);
    const Floats values = Load(x, pack);
    for (int k = 0; k < kPack; ++k) {
      sums[0][k] += values[k] - origin[k];
      sums[1][k] += (values[k] - origin[k]) * (values[k] - origin[k]);
    }
  };
  const auto statistics = [=] __device__(int c, std::array<float, 2> sums) {
    const float offset = sums[0] / rows;
    const float mean = static_cast<float>(static_cast<const Bf16*>(x)[c]) + offset;
    const float variance = Relu(sums[1] / rows - offset * offset);
    const float inverse = rsqrtf(variance + epsilon);
    norm.mean[c] = mean;
    norm.inverse_deviation[c] = inverse;
    norm.factors[c] = norm.scale[c] * inverse;
    norm.factors[norm.width + c] = shift[c] - mean * norm.scale[c] * inverse;
    if (running.mean == nullptr) return;
    running.mean[c] += running.momentum * (mean - running.mean[c]);
    running.variance[c] += running.momentum * (variance * rows / (rows - 1) - running.variance[c]);
    if (c == 0) ++*running.batches;
  };
  SumOverRows<2>(norm.rows, norm.width, norm.scratch, moments, statistics);

  const unsigned packs = norm.width / kPack;
  ForEach(norm.rows * packs, [=] __device__(unsigned i) {
    Floats values = Load(x, i);
    const Floats added = shortcut != nullptr ? Load(shortcut, i) : Floats{};
    const Floats slope = Load(norm.factors, i % packs);
    const Floats offset = Load(norm.factors, packs + i % packs);
    for (int k = 0; k < kPack; ++k) values[k] = values[k] * slope[k] + offset[k] + added[k];
    if (norm.passed != nullptr) {
      unsigned bits = 0;
      for (int k = 0; k < kPack; ++k) {
        bits |= (values[k] > 0 ? 1U : 0U) << k;
        values[k] = Relu(values[k]);
      }
      norm.passed[i] = static_cast<uint8_t>(bits);
    }
    Store(out, i, values);
  });
}

void ChannelNormBackward(const ChannelNorm& norm, const void* x, const void* gradient,
                         const ChannelNormGradients& into) {
  const auto rows = static_cast<float>(norm.rows);
  const auto terms = [=] __device__(int64_t pack, int column, std::array<Floats, 2>& sums) {
    const Floats mean = Load(norm.mean, column);
    const Floats values = Load(x, pack);
    const Floats passed = LoadPassed(norm, gradient, pack);
    for (int k = 0; k < kPack; ++k) {
      sums[0][k] += passed[k];
      sums[1][k] += passed[k] * (values[k] - mean[k]);
    }
  };
  // The gradient of x is a * (the gradient before the ReLU) + b * x + c.
  const auto factors = [=] __device__(int c, std::array<float, 2> sums) {
    const float inverse = norm.inverse_deviation[c];
    into.shift[c] = sums[0];
    into.scale[c] = sums[1] * inverse;
    const float a = norm.scale[c] * inverse;
    const float b = -a * inverse * inverse * sums[1] / rows;
    norm.factors[c] = a;
    norm.factors[norm.width + c] = b;
    norm.factors[2 * norm.width + c] = -a * sums[0] / rows - b * norm.mean[c];
  };
  SumOverRows<2>(norm.rows, norm.width, norm.scratch, terms, factors);

  const unsigned packs = norm.width / kPack;
  ForEach(norm.rows * packs, [=] __device__(unsigned i) {
    Floats values = Load(x, i);
    const Floats passed = LoadPassed(norm, gradient, i);
    const Floats a = Load(norm.factors, i % packs);
    const Floats b = Load(norm.factors, packs + i % packs);
    const Floats c = Load(norm.factors, 2 * packs + i % packs);
    for (int k = 0; k < kPack; ++k) values[k] = a[k] * passed[k] + b[k] * values[k] + c[k];
    Store(into.x, i, values);
    if (into.shortcut != nullptr) Store(into.shortcut, i, passed);
  });
}

}  // namespace regatta::kernels
