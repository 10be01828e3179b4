#include "worker/data/image_folder.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/tensor/dtype.h"
#include "worker/data/folders.h"
#include "worker/data/images.h"
#include "worker/data/partition.h"
#include "worker/data/watched_files.h"

namespace regatta {
namespace {

constexpr size_t kMaxImageBytes = 512 << 20;
constexpr size_t kMaxAspectRatio = 100;

absl::StatusOr<Image> ReadImage(const Path& path, const v1::Data::ImageFolder& settings) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadWholeFile(path, kMaxImageBytes));
  absl::StatusOr<Image> image = DecodeImage(bytes, settings.grayscale());
  RETURN_IF_ERROR(Prefixed(path.string(), image.status()));
  const size_t shorter = std::min(image->height, image->width);
  if (!settings.has_resize() || shorter == settings.resize()) return image;
  if (std::max(image->height, image->width) > kMaxAspectRatio * shorter) {
    return absl::InvalidArgumentError(
        absl::StrCat(path.string(), " is over ", kMaxAspectRatio,
                     " times as long as it is wide. Crop or remove it."));
  }
  return Resized(*image, image->height * settings.resize() / shorter,
                 image->width * settings.resize() / shorter);
}

class ImageReader final : public SampleReader {
 public:
  ImageReader(const std::vector<Path>& files, v1::Data::ImageFolder settings, size_t height,
              size_t width)
      : files_(files), settings_(std::move(settings)), height_(height), width_(width) {}

  absl::Status Read(uint32_t row, std::optional<uint64_t> seed,
                    std::span<float> out) const override {
    ASSIGN_OR_RETURN(const Image image, ReadImage(files_[row], settings_));
    RETURN_IF_ERROR(files_.Check(row));
    if (settings_.has_crop() ? image.height < height_ || image.width < width_
                             : image.height != height_ || image.width != width_) {
      return absl::InvalidArgumentError(absl::StrCat(
          files_[row], " has ", image.width, " by ", image.height, " pixels, and the model takes ",
          width_, " by ", height_, ". Set data.image_folder.resize."));
    }
    Random random(seed.value_or(0));
    // Halves round to even, as torchvision's do.
    const auto place = [&](size_t spare) {
      return seed ? random.Below(spare + 1)
                  : static_cast<size_t>(std::nearbyint(static_cast<double>(spare) / 2));
    };
    const size_t top = place(image.height - height_);
    const size_t left = place(image.width - width_);
    const bool mirrored = seed && settings_.flip() && random.Below(2) == 1;
    float* to = out.data();
    for (size_t c = 0; c < image.channels; ++c) {
      for (size_t y = top; y < top + height_; ++y) {
        const uint8_t* from = &image.pixels[(y * image.width + left) * image.channels + c];
        for (size_t x = 0; x < width_; ++x)
          *to++ = static_cast<float>(from[(mirrored ? width_ - 1 - x : x) * image.channels]) / 255;
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<uint32_t> Digest(uint32_t row, uint32_t crc) const override {
    ASSIGN_OR_RETURN(const std::string bytes, ReadWholeFile(files_[row], kMaxImageBytes));
    return Crc32(bytes, crc);
  }

 private:
  StampedFiles files_;
  v1::Data::ImageFolder settings_;
  size_t height_;
  size_t width_;
};

// An empty folder is a class too, of which this site has no samples.
absl::StatusOr<std::vector<Path>> ListClasses(const Path& root) {
  std::vector<Path> folders;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(root, error)) {
    const std::string name = entry.path().filename();
    if (std::error_code broken;
        entry.is_directory(broken) && !name.starts_with('.') && name != "__MACOSX")
      folders.push_back(entry.path());
  }
  if (error) return FileError(error.value(), "read the folder", root);
  std::ranges::sort(folders);
  return folders;
}

absl::StatusOr<Samples> ReadImages(const Path& root, const v1::Data::ImageFolder& settings,
                                   const DataContext& context, Dataset& data) {
  std::vector<Path> files;
  std::vector<int32_t> labels;
  ASSIGN_OR_RETURN(const std::vector<Path> folders, ListClasses(root));
  for (const Path& folder : folders) {
    RETURN_IF_ERROR(context.Resolve(folder).status());
    const std::string name = Printable(folder.filename().string());
    const auto label = std::ranges::find(data.class_names, name,
                                         [](const v1::ClassName& known) { return known.key(); }) -
                       data.class_names.begin();
    if (label == std::ssize(data.class_names)) data.class_names.emplace_back().set_key(name);
    data.class_names[label].set_spelling(name);
    ASSIGN_OR_RETURN(const std::vector<Path> own, ListFiles(folder, kImageExtensions, context));
    for (const Path& file : own) {
      std::error_code gone;
      data.crc = Crc32(absl::StrCat(file.lexically_relative(root).string(), " ",
                                    std::filesystem::file_size(file, gone)),
                       data.crc);
    }
    files.insert(files.end(), own.begin(), own.end());
    labels.resize(files.size(), static_cast<int32_t>(label));
  }
  if (files.empty())
    return absl::InvalidArgumentError(
        root.string() +
        " has no JPEG or PNG files in folders. Put each class's in a folder of its name.");
  ASSIGN_OR_RETURN(Samples samples, OpenImages(files, settings));
  samples.labels = std::move(labels);
  return samples;
}

}  // namespace

absl::StatusOr<Samples> OpenImages(const std::vector<Path>& files,
                                   const v1::Data::ImageFolder& settings) {
  ASSIGN_OR_RETURN(const Image first, ReadImage(files[0], settings));
  const auto side = [&](size_t own) {
    return static_cast<uint32_t>(settings.has_crop() ? settings.crop() : own);
  };
  Samples samples{
      .shape = {static_cast<uint32_t>(first.channels), side(first.height), side(first.width)}};
  samples.rows = FirstIndices(files.size());
  samples.labels.resize(files.size());
  samples.reader =
      std::make_shared<ImageReader>(files, settings, samples.shape[1], samples.shape[2]);
  return samples;
}

absl::StatusOr<Dataset> LoadImageFolder(const v1::JobSpec& spec, const DataContext& context) {
  const v1::Data::ImageFolder& settings = spec.data().image_folder();
  ASSIGN_OR_RETURN(const SplitFolders splits,
                   FindSplits(settings.path(), settings.test_path(), context));
  Dataset data{.train = {}, .test = {}, .pixels = true};
  ASSIGN_OR_RETURN(data.train, ReadImages(splits.train, settings, context, data));
  if (splits.test.empty()) {
    HoldOut(spec, data);
  } else {
    ASSIGN_OR_RETURN(data.test, ReadImages(splits.test, settings, context, data));
  }
  data.classes = data.class_names.size();
  return data;
}

}  // namespace regatta
