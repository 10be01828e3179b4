#include "common/numeric/codec.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace regatta {
namespace {

constexpr float kLargestCode = 127;
constexpr uint32_t kMagnitudeBits = 0x7fffffff;

// To the nearest, ties to even.
void EncodeBf16(std::span<float> values, std::span<char> codes) {
  for (size_t i = 0; i < values.size(); ++i) {
    const auto bits = std::bit_cast<uint32_t>(values[i]);
    const uint16_t code = std::isnan(values[i]) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    std::memcpy(&codes[2 * i], &code, 2);
    values[i] -= std::bit_cast<float>(uint32_t{code} << 16);
  }
}

// Gives the scale.
float EncodeBlock(std::span<float> values, std::span<char> codes) {
  // As integers, magnitudes keep their order, and NaN is the largest.
  uint32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<uint32_t>(value) & kMagnitudeBits);
  }
  const float scale = std::bit_cast<float>(largest) / kLargestCode;
  if (!std::isnormal(scale)) {
    std::ranges::fill(codes, 0);
    return scale;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    // Adding this and taking it away rounds to a whole number, in a loop that vectorises.
    constexpr float kRounder = 0x1.8p23;
    const float code = values[i] / scale + kRounder - kRounder;
    codes[i] = static_cast<char>(static_cast<int8_t>(code));
    values[i] -= code * scale;
  }
  return scale;
}

}  // namespace

Codec CodecOf(const v1::JobSpec& job) {
  if (job.compression() == "bf16") return Codec::kBf16;
  return job.compression() == "int8" ? Codec::kInt8 : Codec::kNone;
}

size_t CodeBytes(Codec codec, size_t values) { return codec == Codec::kBf16 ? 2 * values : values; }

size_t ScaleCount(Codec codec, size_t values) {
  return codec == Codec::kInt8 ? (values + kCodecBlock - 1) / kCodecBlock : 0;
}

void Encode(Codec codec, std::span<float> values, std::span<char> codes, std::span<float> scales) {
  if (codec == Codec::kBf16) EncodeBf16(values, codes);
  for (size_t block = 0; block < ScaleCount(codec, values.size()); ++block) {
    const size_t begin = block * kCodecBlock;
    const size_t size = std::min(kCodecBlock, values.size() - begin);
    scales[block] = EncodeBlock(values.subspan(begin, size), codes.subspan(begin, size));
  }
}

void AddDecoded(Codec codec, std::string_view codes, std::span<const float> scales,
                std::span<float> sums) {
  for (size_t i = 0; codec == Codec::kBf16 && i < sums.size(); ++i) {
    uint16_t code = 0;
    std::memcpy(&code, &codes[2 * i], 2);
    sums[i] += std::bit_cast<float>(uint32_t{code} << 16);
  }
  for (size_t block = 0; block < ScaleCount(codec, sums.size()); ++block) {
    const float scale = scales[block];
    const size_t end = std::min((block + 1) * kCodecBlock, sums.size());
    for (size_t i = block * kCodecBlock; i < end; ++i) {
      sums[i] += static_cast<float>(static_cast<int8_t>(codes[i])) * scale;
    }
  }
}

std::string ScalesName(const std::string& tensor) { return "scales/" + tensor; }

Layout UpdateLayout(Codec codec, Layout model) {
  Layout scales;
  for (TensorInfo& tensor : model) {
    if (codec == Codec::kNone || !IsFloatingParameter(tensor)) continue;
    tensor.dtype = codec == Codec::kBf16 ? DType::kBF16 : DType::kI8;
    if (codec == Codec::kBf16) continue;
    scales.push_back({ScalesName(tensor.name),
                      DType::kF32,
                      {ScaleCount(codec, tensor.Elements())},
                      v1::TENSOR_ROLE_BUFFER});
  }
  model.insert(model.end(), scales.begin(), scales.end());
  return model;
}

}  // namespace regatta
