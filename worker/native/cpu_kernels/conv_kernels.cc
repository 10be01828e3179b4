#include "worker/native/cpu_kernels/conv_kernels.h"

#include <immintrin.h>

#include <array>
#include <memory>
#include <span>
#include <vector>

// Only these functions are built for AVX, so the program starts on any x86-64 processor.
#define REGATTA_AVX2 __attribute__((target("avx2,fma")))
#define REGATTA_AVX512 __attribute__((target("avx512f,fma")))

// NOLINTBEGIN(portability-simd-intrinsics, modernize-avoid-c-arrays): registers are the point here.
namespace regatta {
namespace {

constexpr int64_t kLanes = 8;
// Output channels whose weights lie together.
constexpr int64_t kPack = 16;
constexpr uint8_t kNoWinner = 4;
constexpr __mmask16 kAll = 0xffff;

template <int Lanes>
struct Width {
  using Register = __m256;
  using Unaligned = __m256_u;
};

template <>
struct Width<16> {
  using Register = __m512;
  using Unaligned = __m512_u;
};

// Pools a vector of channels of one window. A NaN wins, as in ATen.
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

REGATTA_AVX512 inline void Pool(const __m512 (&window)[4], float* pooled, uint8_t* winners) {
  __m512 best = _mm512_setzero_ps();
  __m512i winner = _mm512_set1_epi32(kNoWinner);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const __mmask16 wins = _mm512_kor(_mm512_cmp_ps_mask(window[i], best, _CMP_GT_OQ),
                                      _mm512_cmp_ps_mask(window[i], window[i], _CMP_UNORD_Q));
    best = _mm512_mask_mov_ps(best, wins, window[i]);
    winner = _mm512_mask_set1_epi32(winner, wins, i);
  }
  _mm512_storeu_ps(pooled, best);
  _mm512_mask_cvtepi32_storeu_epi8(winners, kAll, winner);
}

// Computes two vectors of output channels, for `Windows` pooling windows from `window` on. The
// arrays other than `padded` start at those channels.
template <int Lanes, int Windows>
[[gnu::always_inline]] inline void ForwardWindows(const ConvShape& shape, int32_t window,
                                                  const float* padded, const float* weights,
                                                  const float* bias, float* pooled,
                                                  uint8_t* winners) {
  using Register = Width<Lanes>::Register;
  using Vector = Width<Lanes>::Unaligned;
  const int64_t channels = shape.in_channels;
  const int64_t row = (shape.width + 2) * channels;
  const auto across = static_cast<int32_t>(shape.width / 2);
  const int64_t to_second = Lanes < kPack ? Lanes : 9 * channels * kPack;
  Register low[Windows][4];
  Register high[Windows][4];
  const float* inputs[Windows][4];
#pragma GCC unroll 8
  for (int n = 0; n < 4 * Windows; ++n) {
    const int w = n / 4;
    const int i = n % 4;
    low[w][i] = *reinterpret_cast<const Vector*>(bias);
    high[w][i] = *reinterpret_cast<const Vector*>(bias + Lanes);
    inputs[w][i] = padded + (2 * ((window + w) / across) + i / 2) * row +
                   (2 * ((window + w) % across) + i % 2) * channels;
  }
  for (int64_t y = 0; y < 3; ++y) {
    // With channels last, one row of the kernel lies over consecutive values.
    for (int64_t k = y * row; k < y * row + 3 * channels; ++k, weights += kPack) {
      const Register first = *reinterpret_cast<const Vector*>(weights);
      const Register second = *reinterpret_cast<const Vector*>(weights + to_second);
#pragma GCC unroll 8
      for (int n = 0; n < 4 * Windows; ++n) {
        low[n / 4][n % 4] += inputs[n / 4][n % 4][k] * first;
        high[n / 4][n % 4] += inputs[n / 4][n % 4][k] * second;
      }
    }
  }
#pragma GCC unroll 2
  for (int w = 0; w < Windows; ++w) {
    const int64_t at = (window + w) * shape.out_channels;
    Pool(low[w], pooled + at, winners + at);
    Pool(high[w], pooled + at + Lanes, winners + at + Lanes);
  }
}

template <int Lanes>
[[gnu::always_inline]] inline void Forward(const ConvShape& shape, const float* padded,
                                           const float* weights, const float* bias, float* pooled,
                                           uint8_t* winners) {
  // AVX-512 has twice the registers.
  constexpr int kTogether = Lanes / kLanes;
  const auto windows = static_cast<int32_t>((shape.height / 2) * (shape.width / 2));
  // These channels' weights stay in the first-level cache for the whole image.
  for (int64_t out = 0; out < shape.out_channels; out += int64_t{2} * Lanes) {
    const float* own = weights + out * 9 * shape.in_channels;
    int32_t at = 0;
    for (; at + kTogether <= windows; at += kTogether)
      ForwardWindows<Lanes, kTogether>(shape, at, padded, own, bias + out, pooled + out,
                                       winners + out);
    if (at < windows)
      ForwardWindows<Lanes, 1>(shape, at, padded, own, bias + out, pooled + out, winners + out);
  }
}

// A convolution output that has a gradient.
struct Hit {
  // Where the output's receptive field begins in the padded input.
  int32_t offset;
  float gradient;
};

// The next two functions apply one output channel's hits to 96 consecutive weights: a row of its
// kernel, or part of a row.
constexpr int kSpan = 96;

template <int Lanes>
[[gnu::always_inline]] inline void AddToWeights(std::span<const Hit> hits, const float* input,
                                                float* sums) {
  using Vector = Width<Lanes>::Unaligned;
  typename Width<Lanes>::Register held[kSpan / Lanes];
#pragma GCC unroll 12
  for (int i = 0; i < kSpan / Lanes; ++i) held[i] = reinterpret_cast<const Vector*>(sums)[i];
  for (const auto [offset, gradient] : hits) {
    const float* values = input + offset;
#pragma GCC unroll 12
    for (int i = 0; i < kSpan / Lanes; ++i)
      held[i] += gradient * reinterpret_cast<const Vector*>(values)[i];
  }
#pragma GCC unroll 12
  for (int i = 0; i < kSpan / Lanes; ++i) reinterpret_cast<Vector*>(sums)[i] = held[i];
}

template <int Lanes>
[[gnu::always_inline]] inline void AddToInput(std::span<const Hit> hits, const float* weights,
                                              float* sums) {
  using Vector = Width<Lanes>::Unaligned;
  typename Width<Lanes>::Register held[kSpan / Lanes];
#pragma GCC unroll 12
  for (int i = 0; i < kSpan / Lanes; ++i) held[i] = reinterpret_cast<const Vector*>(weights)[i];
  for (const auto [offset, gradient] : hits) {
    float* values = sums + offset;
#pragma GCC unroll 12
    for (int i = 0; i < kSpan / Lanes; ++i)
      reinterpret_cast<Vector*>(values)[i] += gradient * held[i];
  }
}

// The hits of one image, grouped by output channel.
class Hits {
 public:
  Hits(const ConvShape& shape, const float* gradient, const uint8_t* winners)
      : hits_(std::make_unique_for_overwrite<Hit[]>(shape.PooledValues() + 1)) {
    const int64_t channels = shape.in_channels;
    const int64_t row = (shape.width + 2) * channels;
    const std::array<int64_t, 5> shifts = {0, channels, row, row + channels, 0};
    starts_.reserve(shape.out_channels + 1);
    Hit* next = starts_.emplace_back(hits_.get());
    for (int64_t out = 0; out < shape.out_channels; ++out) {
      for (int64_t y = 0, at = out; y < shape.height / 2; ++y) {
        for (int64_t x = 0; x < shape.width / 2; ++x, at += shape.out_channels) {
          // The hit is always written, but kept only if it has a winner, as a branch here cannot be
          // predicted.
          *next = {static_cast<int32_t>(2 * (y * row + x * channels) + shifts[winners[at]]),
                   gradient[at]};
          next += winners[at] != kNoWinner ? 1 : 0;
        }
      }
      starts_.push_back(next);
    }
  }

  std::span<const Hit> Of(int64_t out) const { return {starts_[out], starts_[out + 1]}; }

 private:
  std::unique_ptr<Hit[]> hits_;
  std::vector<Hit*> starts_;
};

// Vectors run along the input channels, and each output channel visits only its own hits. There
// are two passes, as the first-level cache holds the input or its gradient, but not both.
template <int Lanes>
[[gnu::always_inline]] inline void BackwardWide(const ConvShape& shape, const float* padded,
                                                const float* weights, const float* gradient,
                                                const uint8_t* winners, const ConvGradients& sums) {
  const int64_t run = 3 * shape.in_channels;
  const int64_t row = (shape.width + 2) * shape.in_channels;
  const Hits hits(shape, gradient, winners);
  for (int64_t out = 0; out < shape.out_channels; ++out) {
    float bias_sum = 0;
    for (const Hit& hit : hits.Of(out)) bias_sum += hit.gradient;
    sums.bias[out] += bias_sum;
    for (int64_t y = 0; y < 3; ++y) {
      for (int64_t k = 0; k < run; k += kSpan)
        AddToWeights<Lanes>(hits.Of(out), padded + y * row + k,
                            sums.weights + (out * 3 + y) * run + k);
    }
  }
  if (sums.input == nullptr) return;
  for (int64_t out = 0; out < shape.out_channels; ++out) {
    for (int64_t y = 0; y < 3; ++y) {
      for (int64_t k = 0; k < run; k += kSpan)
        AddToInput<Lanes>(hits.Of(out), weights + (out * 3 + y) * run + k,
                          sums.input + y * row + k);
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

// Like BackwardNarrow, for an image of one channel, where a window's whole receptive field fits a
// register.
REGATTA_AVX512 void BackwardGrey(const ConvShape& shape, const float* padded, const float* gradient,
                                 const uint8_t* winners, const ConvGradients& sums) {
  const int64_t row = shape.width + 2;
  const __m512i places = _mm512_setr4_epi32(0, 1, 4, 5);
  for (int64_t out = 0; out < shape.out_channels; out += kPack) {
    __m512 held[9] = {};
    __m512 bias = _mm512_setzero_ps();
    for (int64_t y = 0, at = out; y < shape.height / 2; ++y) {
      for (int64_t x = 0; x < shape.width / 2; ++x, at += shape.out_channels) {
        const float* corner = padded + 2 * (y * row + x);
        __m512 field = _mm512_setzero_ps();
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i)
          field = _mm512_mask_broadcast_f32x4(field, 0xf << 4 * i, _mm_loadu_ps(corner + i * row));
        const __m512i winner = _mm512_maskz_cvtepu8_epi32(
            kAll, _mm_loadu_si128(reinterpret_cast<const __m128i*>(winners + at)));
        const __m512 live = _mm512_maskz_loadu_ps(
            _mm512_cmpneq_epi32_mask(winner, _mm512_set1_epi32(kNoWinner)), gradient + at);
        const __m512i place = _mm512_maskz_permutexvar_epi32(kAll, winner, places);
        bias += live;
#pragma GCC unroll 9
        for (int tap = 0; tap < 9; ++tap) {
          const __m512i from = _mm512_add_epi32(place, _mm512_set1_epi32(tap / 3 * 4 + tap % 3));
          held[tap] += live * _mm512_maskz_permutexvar_ps(kAll, from, field);
        }
      }
    }
#pragma GCC unroll 9
    for (int tap = 0; tap < 9; ++tap)
      *reinterpret_cast<__m512_u*>(sums.weights + tap * shape.out_channels + out) += held[tap];
    *reinterpret_cast<__m512_u*>(sums.bias + out) += bias;
  }
}

// Sums run in the same order with AVX2 and with AVX-512, so both give the same bytes.
template <auto Kernel>
REGATTA_AVX2 void WithAvx2(auto... arguments) {
  Kernel(arguments...);
}

template <auto Kernel>
REGATTA_AVX512 void WithAvx512(auto... arguments) {
  Kernel(arguments...);
}

bool SuitsAvx512(const ConvShape& shape) {
  return __builtin_cpu_supports("avx512f") && shape.out_channels % (2 * kPack) == 0;
}

}  // namespace

bool ConvKernelsApply(const ConvShape& shape, bool needs_input_gradient) {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         shape.out_channels % kPack == 0 && shape.PaddedValues() <= INT32_MAX &&
         (HasWideInput(shape) || !needs_input_gradient);
}

void ConvForward(const ConvShape& shape, const float* padded, const float* weights,
                 const float* bias, float* pooled, uint8_t* winners) {
  if (SuitsAvx512(shape)) {
    WithAvx512<Forward<16>>(shape, padded, weights, bias, pooled, winners);
  } else {
    WithAvx2<Forward<8>>(shape, padded, weights, bias, pooled, winners);
  }
}

void ConvBackward(const ConvShape& shape, const float* padded, const float* weights,
                  const float* pooled_gradient, const uint8_t* winners, const ConvGradients& sums) {
  if (shape.in_channels == 1 && SuitsAvx512(shape)) {
    BackwardGrey(shape, padded, pooled_gradient, winners, sums);
  } else if (!HasWideInput(shape)) {
    BackwardNarrow(shape, padded, pooled_gradient, winners, sums);
  } else if (SuitsAvx512(shape)) {
    WithAvx512<BackwardWide<16>>(shape, padded, weights, pooled_gradient, winners, sums);
  } else {
    WithAvx2<BackwardWide<8>>(shape, padded, weights, pooled_gradient, winners, sums);
  }
}

}  // namespace regatta
// NOLINTEND(portability-simd-intrinsics, modernize-avoid-c-arrays)
