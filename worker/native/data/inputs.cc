#include "worker/native/data/inputs.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "worker/native/data/csv_source.h"
#include "worker/native/data/folders.h"
#include "worker/native/data/hdf5_source.h"
#include "worker/native/data/idx.h"
#include "worker/native/data/image_folder.h"
#include "worker/native/data/labels.h"
#include "worker/native/data/sample_folder.h"

namespace regatta {
namespace {

bool HasExtension(const Path& path, std::span<const std::string_view> extensions) {
  return std::ranges::count(extensions, absl::AsciiStrToLower(path.extension().string())) > 0;
}

// The images or the .pt files at `path`. If there are both, only the kind that the job trained on.
absl::StatusOr<std::vector<Path>> FilesAt(const Path& path, const v1::Data& settings,
                                          const DataContext& context) {
  std::vector<std::string_view> extensions(kImageExtensions.begin(), kImageExtensions.end());
  extensions.insert(extensions.end(), kSampleExtensions.begin(), kSampleExtensions.end());
  Listing listing;
  if (std::error_code missing; std::filesystem::is_directory(path, missing)) {
    RETURN_IF_ERROR(ListFiles(path, extensions, context, listing));
  } else if (HasExtension(path, extensions)) {
    listing.samples = {path};
  }
  std::vector<Path> own_kind = listing.samples;
  const size_t others = std::erase_if(own_kind, [&](const Path& file) {
    return HasExtension(file, kSampleExtensions) != settings.has_sample_folder();
  });
  if (own_kind.empty()) return listing.samples;
  if (others > 0)
    std::cerr << "warning: leaving out " << Counted(others, "file")
              << " of another kind than the job's.\n";
  return own_kind;
}

absl::StatusOr<Samples> OpenIdxInputs(const Path& path) {
  ASSIGN_OR_RETURN(IdxFile file, ReadIdxFile(path));
  if (file.shape.size() != 3 || file.values.empty())
    return absl::InvalidArgumentError(path.string() + " does not hold images.");
  return Samples{.shape = {1, file.shape[1], file.shape[2]},
                 .pixels = std::move(file.values),
                 .labels = std::vector<int32_t>(file.shape[0])};
}

absl::StatusOr<Inputs> Open(const Path& path, const v1::Data& settings,
                            const v1::DataSummary& trained, const DataContext& context) {
  Inputs inputs;
  if (trained.has_table()) {
    ASSIGN_OR_RETURN(const Path file, context.ResolveFile(path));
    ASSIGN_OR_RETURN(inputs.samples, OpenTableInputs(file, settings.csv(), trained, context));
    return inputs;
  }
  ASSIGN_OR_RETURN(const std::vector<Path> files, FilesAt(path, settings, context));
  for (const Path& file : files)
    inputs.names.push_back(file == path ? file.filename() : file.lexically_relative(path));
  const bool hdf5 = files.empty() && (settings.has_hdf5() || path.extension() == ".h5" ||
                                      path.extension() == ".hdf5");
  if (hdf5 || (!files.empty() && HasExtension(files[0], kSampleExtensions))) {
    ASSIGN_OR_RETURN(inputs.samples, hdf5 ? OpenHdf5Inputs(path, settings, trained)
                                          : OpenSampleFiles(files, settings, trained, context));
    return inputs;
  }
  if (files.empty() && path.filename().string().find("ubyte") == std::string::npos) {
    return absl::InvalidArgumentError(
        path.string() + " has no JPEG, PNG or .pt files, and is not an HDF5 or IDX file.");
  }
  if (DivisorOf(trained) != 255) {
    return absl::InvalidArgumentError(
        path.string() +
        " holds images, but the model was not trained on bytes divided by 255. Store the inputs as "
        "its training data was.");
  }
  v1::Data::ImageFolder look = settings.image_folder();
  look.set_grayscale(trained.shape(0) == 1);
  ASSIGN_OR_RETURN(inputs.samples, files.empty() ? OpenIdxInputs(path) : OpenImages(files, look));
  return inputs;
}

}  // namespace

absl::StatusOr<Inputs> OpenInputs(const Path& path, const v1::Data& settings,
                                  const v1::DataSummary& trained, const DataContext& context) {
  if (!Exists(path))
    return absl::InvalidArgumentError("--input: there is no " + path.string() + ".");
  ASSIGN_OR_RETURN(Inputs inputs, Open(path, settings, trained, context));
  if (std::ranges::equal(inputs.samples.shape, trained.shape())) return inputs;
  return absl::InvalidArgumentError(
      absl::StrCat(path.string(), " has samples of the shape ", DescribeShape(inputs.samples.shape),
                   ", but the model takes ", DescribeShape(trained.shape()), "."));
}

}  // namespace regatta
