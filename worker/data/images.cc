#include "worker/data/images.h"

#include <png.h>
#include <turbojpeg.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"

namespace regatta {
namespace {

constexpr size_t kMaxPixels = 100'000'000;

absl::Status Damaged(std::string_view detail) {
  return absl::InvalidArgumentError(
      absl::StrCat("it cannot be decoded (", detail, "). Replace or remove it."));
}

absl::StatusOr<Image> Blank(size_t height, size_t width, size_t channels) {
  if (height * width == 0 || height * width > kMaxPixels) {
    return absl::InvalidArgumentError(absl::StrCat(
        "it has ", width, " by ", height, " pixels, and the limit is 100 million. Shrink it."));
  }
  return Image{height, width, channels, std::vector<uint8_t>(height * width * channels)};
}

absl::StatusOr<Image> DecodeJpeg(std::string_view bytes) {
  const std::unique_ptr<void, void (*)(tjhandle)> decoder(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
  if (tj3DecompressHeader(decoder.get(), data, bytes.size()) != 0 &&
      tj3GetErrorCode(decoder.get()) == TJERR_FATAL)
    return Damaged(tj3GetErrorStr(decoder.get()));
  const int space = tj3Get(decoder.get(), TJPARAM_COLORSPACE);
  const bool inks = space == TJCS_CMYK || space == TJCS_YCCK;
  ASSIGN_OR_RETURN(Image image, Blank(std::max(0, tj3Get(decoder.get(), TJPARAM_JPEGHEIGHT)),
                                      std::max(0, tj3Get(decoder.get(), TJPARAM_JPEGWIDTH)), 4));
  if (tj3Decompress8(decoder.get(), data, bytes.size(), image.pixels.data(), 0,
                     inks ? TJPF_CMYK : TJPF_RGBX) != 0) {
    // Cameras' files draw other warnings, and are whole.
    const std::string_view detail = tj3GetErrorStr(decoder.get());
    if (tj3GetErrorCode(decoder.get()) == TJERR_FATAL || detail.find("remature end") != detail.npos)
      return Damaged(detail);
  }
  // Adobe stores the inks inverted.
  for (size_t i = 0; inks && i < image.pixels.size(); i += 4) {
    for (size_t c = 0; c < 3; ++c)
      image.pixels[i + c] = (image.pixels[i + c] * image.pixels[i + 3] + 127) / 255;
  }
  return image;
}

absl::StatusOr<Image> DecodePng(std::string_view bytes) {
  png_image png{};
  png.version = PNG_IMAGE_VERSION;
  const absl::Cleanup release = [&] { png_image_free(&png); };
  if (png_image_begin_read_from_memory(&png, bytes.data(), bytes.size()) == 0)
    return Damaged(png.message);
  png.format = PNG_FORMAT_RGBA;
  png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
  ASSIGN_OR_RETURN(Image image, Blank(png.height, png.width, 4));
  if (png_image_finish_read(&png, nullptr, image.pixels.data(), 0, nullptr) == 0)
    return Damaged(png.message);
  return image;
}

// Which old positions make a new one.
struct Window {
  size_t first = 0;
  std::vector<float> weights;
};

std::vector<Window> Windows(size_t from, size_t to) {
  const double step = static_cast<double>(from) / static_cast<double>(to);
  const double reach = std::max(step, 1.0);
  std::vector<Window> windows(to);
  for (size_t i = 0; i < to; ++i) {
    const double centre = (static_cast<double>(i) + 0.5) * step;
    Window& window = windows[i];
    window.first = std::lround(std::max(centre - reach, 0.0));
    float total = 0;
    for (size_t at = window.first; at < std::min<size_t>(from, std::lround(centre + reach)); ++at) {
      total += window.weights.emplace_back(
          std::max(0.0, 1 - std::abs(static_cast<double>(at) + 0.5 - centre) / reach));
    }
    for (float& weight : window.weights) weight /= total;
  }
  return windows;
}

uint8_t Rounded(float value) { return static_cast<uint8_t>(std::min(value + 0.5F, 255.0F)); }

}  // namespace

absl::StatusOr<Image> DecodeImage(std::string_view bytes, bool grayscale) {
  const bool png = bytes.starts_with("\x89PNG");
  if (!png && !bytes.starts_with("\xFF\xD8")) return Damaged("it is neither JPEG nor PNG");
  ASSIGN_OR_RETURN(Image image, png ? DecodePng(bytes) : DecodeJpeg(bytes));
  uint8_t* to = image.pixels.data();
  for (const uint8_t* from = to; from < image.pixels.data() + image.pixels.size(); from += 4) {
    if (grayscale) {
      *to++ = (299 * from[0] + 587 * from[1] + 114 * from[2] + 500) / 1000;
    } else {
      for (size_t c = 0; c < 3; ++c) *to++ = from[c];
    }
  }
  image.channels = grayscale ? 1 : 3;
  image.pixels.resize(to - image.pixels.data());
  return image;
}

// Rows are combined first, since that vectorises, and leaves fewer for the columns.
Image Resized(const Image& image, size_t height, size_t width) {
  const size_t channels = image.channels;
  Image resized{height, width, channels};
  resized.pixels.reserve(height * width * channels);
  const std::vector<Window> columns = Windows(image.width, width);
  std::vector<float> row(image.width * channels);
  for (const Window& rows : Windows(image.height, height)) {
    std::ranges::fill(row, 0);
    for (const uint8_t* from = &image.pixels[rows.first * row.size()];
         const float weight : rows.weights) {
      for (float& sum : row) sum += weight * static_cast<float>(*from++);
    }
    for (const Window& window : columns) {
      for (size_t c = 0; c < channels; ++c) {
        float sum = 0;
        for (size_t x = window.first; const float weight : window.weights)
          sum += weight * row[x++ * channels + c];
        resized.pixels.push_back(Rounded(sum));
      }
    }
  }
  return resized;
}

}  // namespace regatta
