#include "worker/native/data/images.h"

#include <png.h>
#include <turbojpeg.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csetjmp>
#include <memory>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"

namespace regatta {
namespace {

constexpr size_t kMaxPixels = 100'000'000;

absl::Status Damaged(std::string_view detail) {
  return absl::InvalidArgumentError(
      absl::StrCat("it cannot be decoded (", detail, "). Replace or remove it."));
}

// An image as a library gives it.
struct Decoded {
  size_t height = 0;
  size_t width = 0;
  // Each pixel is red, green, blue and a spare byte, or if `deep` the high and the low byte of its
  // grey and two spare ones.
  bool deep = false;
  std::vector<uint8_t> pixels = {};
};

absl::StatusOr<Decoded> Blank(size_t height, size_t width) {
  if (height * width == 0 || height * width > kMaxPixels) {
    return absl::InvalidArgumentError(absl::StrCat(
        "it has ", width, " by ", height, " pixels, and the limit is 100 million. Shrink it."));
  }
  return Decoded{height, width, false, std::vector<uint8_t>(height * width * 4)};
}

absl::StatusOr<Decoded> DecodeJpeg(std::string_view bytes) {
  const std::unique_ptr<void, void (*)(tjhandle)> decoder(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
  if (tj3DecompressHeader(decoder.get(), data, bytes.size()) != 0 &&
      tj3GetErrorCode(decoder.get()) == TJERR_FATAL)
    return Damaged(tj3GetErrorStr(decoder.get()));
  const int space = tj3Get(decoder.get(), TJPARAM_COLORSPACE);
  const bool inks = space == TJCS_CMYK || space == TJCS_YCCK;
  ASSIGN_OR_RETURN(Decoded image, Blank(std::max(0, tj3Get(decoder.get(), TJPARAM_JPEGHEIGHT)),
                                        std::max(0, tj3Get(decoder.get(), TJPARAM_JPEGWIDTH))));
  if (tj3Decompress8(decoder.get(), data, bytes.size(), image.pixels.data(), 0,
                     inks ? TJPF_CMYK : TJPF_RGBX) != 0) {
    // Cameras' files often cause other warnings, although they are complete.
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

// libpng's simple interface applies gamma, so this class uses the full interface. That interface
// reports an error by longjmp, which is why Attempt's work must own nothing that has a destructor.
class PngReader {
 public:
  explicit PngReader(std::string_view bytes) : rest_(bytes) {
    png_set_read_fn(png_, this, Supply);
    png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    // Only the pixels, the palette and its transparency are read.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
  }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  absl::StatusOr<Decoded> Decode() {
    if (!Attempt([&] { png_read_info(png_, info_); })) return Damaged(error_.data());
    ASSIGN_OR_RETURN(Decoded image,
                     Blank(png_get_image_height(png_, info_), png_get_image_width(png_, info_)));
    image.deep = png_get_bit_depth(png_, info_) == 16 &&
                 png_get_color_type(png_, info_) == PNG_COLOR_TYPE_GRAY;
    const bool read = Attempt([&] {
      if (!image.deep) {
        png_set_expand(png_);
        png_set_strip_16(png_);
        png_set_gray_to_rgb(png_);
      }
      png_set_filler(png_, 0, PNG_FILLER_AFTER);
      const int passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
      if (png_get_rowbytes(png_, info_) != image.width * 4) png_error(png_, "its form is unknown");
      for (size_t row = 0; row < passes * image.height; ++row)
        png_read_row(png_, &image.pixels[row % image.height * image.width * 4], nullptr);
    });
    if (!read) return Damaged(error_.data());
    return image;
  }

 private:
  template <typename Work>
  bool Attempt(const Work& work) {
    if (setjmp(png_jmpbuf(png_)) != 0) return false;  // NOLINT: the library has no other way.
    work();
    return true;
  }

  static void Supply(png_structp png, png_bytep to, size_t count) {
    std::string_view& rest = static_cast<PngReader*>(png_get_io_ptr(png))->rest_;
    if (count > rest.size()) png_error(png, "it is cut short");
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(to), count));
  }

  static void Fail(png_structp png, png_const_charp message) {
    auto& error = static_cast<PngReader*>(png_get_error_ptr(png))->error_;
    std::string_view(message).copy(error.data(), error.size() - 1);
    png_longjmp(png, 1);
  }

  std::string_view rest_;
  std::array<char, 200> error_{};
  png_structp png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, Fail,
                                            [](png_structp, png_const_charp) {});
  png_infop info_ = png_create_info_struct(png_);
};

// The old positions, from `first` on, whose weighted sum makes one position of a resized image.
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

}  // namespace

absl::StatusOr<Image> DecodeImage(std::string_view bytes, bool grayscale) {
  const bool png = bytes.starts_with("\x89PNG");
  if (!png && !bytes.starts_with("\xFF\xD8")) return Damaged("it is neither JPEG nor PNG");
  ASSIGN_OR_RETURN(const Decoded decoded, png ? PngReader(bytes).Decode() : DecodeJpeg(bytes));
  Image image{decoded.height, decoded.width, grayscale ? 1U : 3U, decoded.deep ? 65535.0F : 255.0F};
  image.pixels.resize(image.height * image.width * image.channels);
  uint16_t* to = image.pixels.data();
  const uint8_t* const end = decoded.pixels.data() + decoded.pixels.size();
  for (const uint8_t* from = decoded.pixels.data(); from < end; from += 4) {
    if (decoded.deep) {
      to = std::fill_n(to, image.channels, from[0] << 8 | from[1]);
    } else if (grayscale) {
      // ITU-R 601's weights, in 65536ths.
      *to++ = (19595 * from[0] + 38470 * from[1] + 7471 * from[2] + 32768) >> 16;
    } else {
      for (size_t c = 0; c < 3; ++c) *to++ = from[c];
    }
  }
  return image;
}

// Rows are combined first, since that vectorises, and leaves fewer for the columns.
Image Resized(const Image& image, size_t height, size_t width) {
  const size_t channels = image.channels;
  Image resized{height, width, channels, image.white};
  resized.pixels.reserve(height * width * channels);
  const std::vector<Window> columns = Windows(image.width, width);
  std::vector<float> row(image.width * channels);
  for (const Window& rows : Windows(image.height, height)) {
    std::ranges::fill(row, 0);
    for (const uint16_t* from = &image.pixels[rows.first * row.size()];
         const float weight : rows.weights) {
      for (float& sum : row) sum += weight * static_cast<float>(*from++);
    }
    for (const Window& window : columns) {
      for (size_t c = 0; c < channels; ++c) {
        float sum = 0;
        for (size_t x = window.first; const float weight : window.weights)
          sum += weight * row[x++ * channels + c];
        resized.pixels.push_back(static_cast<uint16_t>(std::min(sum + 0.5F, image.white)));
      }
    }
  }
  return resized;
}

}  // namespace regatta
