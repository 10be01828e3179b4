#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace regatta {

// `pixels` is laid out as [height][width][channels].
struct Image {
  size_t height = 0;
  size_t width = 0;
  size_t channels = 0;
  // The brightest value: 255, or 65535 for grey of 16 bits.
  float white = 255;
  std::vector<uint16_t> pixels = {};
};

// JPEG or PNG, whatever the file is called, as RGB or as grey. The values are the stored ones, as
// Pillow gives them: gamma, colour profiles and transparency play no part.
// InvalidArgument if it is damaged, or has over 100 million pixels.
absl::StatusOr<Image> DecodeImage(std::string_view bytes, bool grayscale);

// Resizes bilinearly, and averages when shrinking, as Pillow does.
Image Resized(const Image& image, size_t height, size_t width);

}  // namespace regatta
