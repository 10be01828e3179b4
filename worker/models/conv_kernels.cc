#include "worker/models/conv_kernels.h"

#include <immintrin.h>

#include <array>
#include <vector>

// Only these functions are built for AVX2, so the program starts on any x86-64 processor.
#define REGATTA_AVX2 __attribute__((target("avx2,fma")))

// NOLINTBEGIN(portability-simd-intrinsics, modernize-avoid-c-arrays): registers are the point here.
namespace regatta {
namespace {

constexpr int64_t kLanes = 8;
constexpr uint8_t kNoWinner = 4;

// Pools eight channels of one window. A NaN wins, as in ATen.
REGATTA_AVX2 inline void Pool(const __m256 (&window)[4], float* pooled, uint8_t* winners) {
  __m256 best = _mm256_setzero_ps();
  __m256 winner = _mm256_set1_ps(kNoWinner);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const __m256 wins = _mm256_or_ps(_mm256_cmp_ps(window[i], best, _CMP_GT_OQ),
                                     _mm256_cmp_ps(window[i], window[i], _CMP_UNORD_Q));
    best = _mm256_blendv_ps(best, window[i], wins);
    winner = _mm256_blendv_ps(winner, _mm256_set1_ps(static_cast<float>(i)), wins);
  }
  _mm256_storeu_ps(pooled, best);
  const __m256i whole = _mm256_cvtps_epi32(winner);
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  _mm_storeu_si64(winners, _mm_packus_epi16(halves, halves));
}

// Sixteen channels of the window whose receptive field starts at `corner`.
REGATTA_AVX2 inline void ForwardWindow(const float* corner, int64_t row, int64_t channels,
                                       const float* weights, const float* bias, float* pooled,
                                       uint8_t* winners) {
  __m256 low[4];
  __m256 high[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    low[i] = _mm256_loadu_ps(bias);
    high[i] = _mm256_loadu_ps(bias + kLanes);
  }
  for (int64_t y = 0; y < 3; ++y) {
    // With channels last, one row of the kernel lies over consecutive values.
    const float* top = corner + y * row;
    const float* const inputs[4] = {top, top + channels, top + row, top + row + channels};
    for (int64_t k = 0; k < 3 * channels; ++k, weights += 2 * kLanes) {
      const __m256 first = _mm256_loadu_ps(weights);
      const __m256 second = _mm256_loadu_ps(weights + kLanes);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const __m256 value = _mm256_broadcast_ss(inputs[i] + k);
        low[i] = _mm256_fmadd_ps(value, first, low[i]);
        high[i] = _mm256_fmadd_ps(value, second, high[i]);
      }
    }
  }
  Pool(low, pooled, winners);
  Pool(high, pooled + kLanes, winners + kLanes);
}

// A convolution output that has a gradient.
struct Hit {
  // Of its receptive field in the padded input.
  int32_t offset;
  float gradient;
};

// One output channel's hits, against 96 consecutive weights: a row of its kernel, or part of one.
constexpr int kSpan = 12;

REGATTA_AVX2 inline void AddToWeights(const Hit* hits, size_t count, const float* input,
                                      float* sums) {
  __m256 held[kSpan];
#pragma GCC unroll 12
  for (int i = 0; i < kSpan; ++i) held[i] = _mm256_loadu_ps(sums + i * kLanes);
  for (size_t h = 0; h < count; ++h) {
    const __m256 gradient = _mm256_broadcast_ss(&hits[h].gradient);
    const float* values = input + hits[h].offset;
#pragma GCC unroll 12
    for (int i = 0; i < kSpan; ++i) {
      held[i] = _mm256_fmadd_ps(gradient, _mm256_loadu_ps(values + i * kLanes), held[i]);
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kSpan; ++i) _mm256_storeu_ps(sums + i * kLanes, held[i]);
}

REGATTA_AVX2 inline void AddToInput(const Hit* hits, size_t count, const float* weights,
                                    float* sums) {
  __m256 held[kSpan];
#pragma GCC unroll 12
  for (int i = 0; i < kSpan; ++i) held[i] = _mm256_loadu_ps(weights + i * kLanes);
  for (size_t h = 0; h < count; ++h) {
    const __m256 gradient = _mm256_broadcast_ss(&hits[h].gradient);
    float* values = sums + hits[h].offset;
#pragma GCC unroll 12
    for (int i = 0; i < kSpan; ++i) {
      float* at = values + i * kLanes;
      _mm256_storeu_ps(at, _mm256_fmadd_ps(gradient, held[i], _mm256_loadu_ps(at)));
    }
  }
}

// Vectors run along the input channels, and each output channel visits only its own hits.
REGATTA_AVX2 void BackwardWide(const ConvShape& shape, const float* padded, const float* weights,
                               const float* gradient, const uint8_t* winners,
                               const ConvGradients& sums) {
  const int64_t channels = shape.in_channels;
  const int64_t row = (shape.width + 2) * channels;
  const std::array<int64_t, 5> shifts = {0, channels, row, row + channels, 0};
  std::vector<Hit> hits((shape.height / 2) * (shape.width / 2) + 1);
  for (int64_t out = 0; out < shape.out_channels; ++out) {
    size_t count = 0;
    for (int64_t y = 0, at = out; y < shape.height / 2; ++y) {
      for (int64_t x = 0; x < shape.width / 2; ++x, at += shape.out_channels) {
        // Written always and kept sometimes, as a branch here cannot be predicted.
        hits[count] = {static_cast<int32_t>(2 * (y * row + x * channels) + shifts[winners[at]]),
                       gradient[at]};
        count += winners[at] != kNoWinner ? 1 : 0;
      }
    }
    float bias_sum = 0;
    for (size_t h = 0; h < count; ++h) bias_sum += hits[h].gradient;
    sums.bias[out] += bias_sum;
    for (int64_t y = 0; y < 3; ++y) {
      for (int64_t k = 0; k < 3 * channels; k += kSpan * kLanes) {
        const int64_t weight = (out * 3 + y) * 3 * channels + k;
        AddToWeights(hits.data(), count, padded + y * row + k, sums.weights + weight);
        if (sums.input != nullptr)
          AddToInput(hits.data(), count, weights + weight, sums.input + y * row + k);
      }
    }
  }
}

// One input channel against eight output channels. Each lane picks its winner's input by a shuffle.
REGATTA_AVX2 inline void BackwardLanes(const ConvShape& shape, const float* padded,
                                       const float* gradient, const uint8_t* winners,
                                       float* weight_sums, float* bias_sums) {
  const int64_t channels = shape.in_channels;
  const int64_t row = (shape.width + 2) * channels;
  __m256 held[9] = {};
  __m256 bias = _mm256_setzero_ps();
  for (int64_t y = 0, at = 0; y < shape.height / 2; ++y) {
    for (int64_t x = 0; x < shape.width / 2; ++x, at += shape.out_channels) {
      const __m256i winner = _mm256_cvtepu8_epi32(_mm_loadu_si64(winners + at));
      const __m256i lost = _mm256_cmpeq_epi32(winner, _mm256_set1_epi32(kNoWinner));
      const __m256 live =
          _mm256_andnot_ps(_mm256_castsi256_ps(lost), _mm256_loadu_ps(gradient + at));
      bias = _mm256_add_ps(bias, live);
#pragma GCC unroll 9
      for (int tap = 0; tap < 9; ++tap) {
        const float* top = padded + (2 * y + tap / 3) * row + (2 * x + tap % 3) * channels;
        const __m128 four = _mm_setr_ps(top[0], top[channels], top[row], top[row + channels]);
        held[tap] = _mm256_fmadd_ps(live, _mm256_permutevar_ps(_mm256_set_m128(four, four), winner),
                                    held[tap]);
      }
    }
  }
#pragma GCC unroll 9
  for (int tap = 0; tap < 9; ++tap) {
    float* sum = weight_sums + tap * channels * shape.out_channels;
    _mm256_storeu_ps(sum, _mm256_add_ps(_mm256_loadu_ps(sum), held[tap]));
  }
  if (bias_sums != nullptr)
    _mm256_storeu_ps(bias_sums, _mm256_add_ps(_mm256_loadu_ps(bias_sums), bias));
}

REGATTA_AVX2 void BackwardNarrow(const ConvShape& shape, const float* padded, const float* gradient,
                                 const uint8_t* winners, const ConvGradients& sums) {
  for (int64_t in = 0; in < shape.in_channels; ++in) {
    for (int64_t out = 0; out < shape.out_channels; out += kLanes) {
      BackwardLanes(shape, padded + in, gradient + out, winners + out,
                    sums.weights + in * shape.out_channels + out,
                    in == 0 ? sums.bias + out : nullptr);
    }
  }
}

REGATTA_AVX2 void Forward(const ConvShape& shape, const float* padded, const float* weights,
                          const float* bias, float* pooled, uint8_t* winners) {
  const int64_t channels = shape.in_channels;
  const int64_t row = (shape.width + 2) * channels;
  // Sixteen channels' weights stay in the first-level cache for the whole image.
  for (int64_t out = 0; out < shape.out_channels; out += 2 * kLanes) {
    for (int64_t y = 0, at = out; y < shape.height / 2; ++y) {
      for (int64_t x = 0; x < shape.width / 2; ++x, at += shape.out_channels) {
        ForwardWindow(padded + 2 * (y * row + x * channels), row, channels,
                      weights + out * 9 * channels, bias + out, pooled + at, winners + at);
      }
    }
  }
}

}  // namespace

bool ConvKernelsApply(const ConvShape& shape, bool needs_input_gradient) {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         shape.out_channels % (2 * kLanes) == 0 && shape.PaddedValues() <= INT32_MAX &&
         (HasWideInput(shape) || !needs_input_gradient);
}

void ConvForward(const ConvShape& shape, const float* padded, const float* weights,
                 const float* bias, float* pooled, uint8_t* winners) {
  Forward(shape, padded, weights, bias, pooled, winners);
}

void ConvBackward(const ConvShape& shape, const float* padded, const float* weights,
                  const float* pooled_gradient, const uint8_t* winners, const ConvGradients& sums) {
  if (HasWideInput(shape)) {
    BackwardWide(shape, padded, weights, pooled_gradient, winners, sums);
  } else {
    BackwardNarrow(shape, padded, pooled_gradient, winners, sums);
  }
}

}  // namespace regatta
// NOLINTEND(portability-simd-intrinsics, modernize-avoid-c-arrays)
