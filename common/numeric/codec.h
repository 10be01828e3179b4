// The lossy codes of a job's `compression`.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "common/tensor/layout.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

enum class Codec { kNone, kBf16, kInt8 };

// Under kInt8, this many values share a scale: their largest magnitude over 127.
inline constexpr size_t kCodecBlock = 256;

Codec CodecOf(const v1::JobSpec& job);

// How many bytes of codes, and how many scales, encode `values` values. These and the next two
// functions are not for kNone.
size_t CodeBytes(Codec codec, size_t values);
size_t ScaleCount(Codec codec, size_t values);

// Encodes `values`, and leaves in them the error of the encoding. A value that is not finite spoils
// its code or its scale, so it is never hidden.
void Encode(Codec codec, std::span<float> values, std::span<char> codes, std::span<float> scales);
// Adds the decoded values to `sums`.
void AddDecoded(Codec codec, std::string_view codes, std::span<const float> scales,
                std::span<float> sums);

std::string ScalesName(const std::string& tensor);
// The layout of an update to `model`, as hub.proto describes it. `codec` may be kNone.
Layout UpdateLayout(Codec codec, Layout model);

}  // namespace regatta
