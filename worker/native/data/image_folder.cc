#include "worker/native/data/image_folder.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/tensor/dtype.h"
#include "worker/native/data/class_book.h"
#include "worker/native/data/folders.h"
#include "worker/native/data/format0.h"
#include "worker/native/data/holdout.h"
#include "worker/native/data/images.h"
#include "worker/native/data/subset.h"
#include "worker/native/data/watched_files.h"
#include "worker/native/text/withheld.h"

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
        const uint16_t* from = &image.pixels[(y * image.width + left) * image.channels + c];
        for (size_t x = 0; x < width_; ++x)
          *to++ = static_cast<float>(from[(mirrored ? width_ - 1 - x : x) * image.channels]) /
                  image.white;
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<uint32_t> Digest(uint32_t row) const override {
    ASSIGN_OR_RETURN(const std::string bytes, ReadWholeFile(files_[row], kMaxImageBytes));
    return Crc32(bytes);
  }

 private:
  StampedFiles files_;
  v1::Data::ImageFolder settings_;
  size_t height_;
  size_t width_;
};

// Checks that `folders` are classes, and not splits or sites. The folder of a split or a site holds
// the classes' folders, whereas a class's folder holds images.
absl::Status CheckAreClasses(const Path& root, const std::vector<Path>& folders, const Path& given,
                             const DataContext& context) {
  std::string found;
  std::vector<std::string> names;
  Path likeliest;
  for (const Path& folder : folders) {
    const std::string name = folder.filename();
    names.push_back(FromData(name));
    const DataSplit split = SplitNamedIn(name);
    if (split == DataSplit::kTest || split == DataSplit::kValidation)
      found = FromData(Quoted(name)) + " is named like a split";
    // Some data sets have one folder, such as `images`, in every class.
    ASSIGN_OR_RETURN(const std::vector<Path> inner, ListFolders(folder, context));
    if (inner.size() >= 2) found = FromData(Quoted(name)) + " has several folders in it";
    if (split == DataSplit::kTrain || (likeliest.empty() && inner.size() >= 2)) likeliest = name;
  }
  if (found.empty()) return absl::OkStatus();
  const Path path = given / (likeliest.empty() ? "FOLDER" : FromData(likeliest));
  return absl::InvalidArgumentError(absl::StrCat(
      "the folders in ", root.string(), " may be splits or sites, and not classes: ", found, ". ",
      OfferReadings("data.image_folder",
                    {{"and any test_path if that is the training data", "path", path.string()},
                     {"if they are classes", "classes", names}})));
}

// An empty folder is a class too, of which this site has no samples.
absl::StatusOr<Samples> ReadImages(const v1::JobSpec& spec, const SplitFolders& splits, bool test,
                                   const DataContext& context, ClassBook& classes, Dataset& data) {
  const Path& root = test ? splits.test : splits.train;
  const std::string_view where = test ? "test" : "training";
  ASSIGN_OR_RETURN(std::vector<Path> folders, ListFolders(root, context));
  Listing listing;
  if (context.format0 == nullptr) {
    // The test data may lie within the training data's folder.
    std::erase(folders, splits.test);
    ASSIGN_OR_RETURN(const Path top, context.ResolveForShard(spec.data().image_folder().path()));
    const Path given = spec.data().image_folder().path() / root.lexically_relative(top);
    if (DeclaredClasses(spec).empty())
      RETURN_IF_ERROR(CheckAreClasses(root, folders, given.lexically_normal(), context));
  }
  std::vector<int32_t> labels;
  size_t unlabelled = 0;
  for (const Path& folder : folders) {
    const absl::StatusOr<std::optional<int32_t>> label =
        classes.Add(Printable(folder.filename().string()));
    RETURN_IF_ERROR(Prefixed(root.string(), label.status()));
    RETURN_IF_ERROR(ListFiles(folder, kImageExtensions, context, listing));
    if (!label->has_value()) {
      unlabelled += listing.samples.size() - labels.size();
      listing.samples.resize(labels.size());
    }
    labels.resize(listing.samples.size(), label->value_or(0));
  }
  if (labels.empty())
    return absl::InvalidArgumentError(
        root.string() +
        " has no JPEG or PNG files in folders. Put each class's in a folder of its name.");
  for (const Path& file : EntriesOf(context.format0 == nullptr ? root : "")) {
    if (!IsClutter(file) &&
        std::ranges::count(kImageExtensions, absl::AsciiStrToLower(file.extension().string())) > 0)
      return absl::InvalidArgumentError(file.string() +
                                        " is in no class's folder. Move it into one, or away.");
  }
  NoteUnlabelled(unlabelled, where, data.found);
  NoteOtherFiles(listing, where, data.found);
  if (context.format0 != nullptr) DigestNamesAsFormat0(root, listing.samples, data);
  ASSIGN_OR_RETURN(Samples samples, OpenImages(listing.samples, spec.data().image_folder()));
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
  Dataset data;
  data.found.set_pixels(true);
  data.found.set_input_type("bytes");
  data.found.set_divide_by(255);
  ASSIGN_OR_RETURN(const SplitFolders splits,
                   FindSplits(settings.path(), settings.test_path(), context, data.found));
  ClassBook classes(spec, context);
  ASSIGN_OR_RETURN(data.train, ReadImages(spec, splits, /*test=*/false, context, classes, data));
  if (!splits.test.empty()) {
    classes.BeginTest();
    ASSIGN_OR_RETURN(data.test, ReadImages(spec, splits, /*test=*/true, context, classes, data));
  }
  classes.Finish(data.found);
  if (splits.test.empty()) RETURN_IF_ERROR(HoldOut(spec, context, data));
  return data;
}

}  // namespace regatta
