#include "worker/data/inputs.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "worker/data/csv_source.h"
#include "worker/data/folders.h"
#include "worker/data/hdf5_source.h"
#include "worker/data/idx.h"
#include "worker/data/image_folder.h"
#include "worker/data/labels.h"
#include "worker/data/sample_folder.h"

namespace regatta {
namespace {

absl::StatusOr<std::vector<Path>> FilesAt(const Path& path,
                                          std::span<const std::string_view> extensions,
                                          const DataContext& context) {
  if (std::error_code missing; std::filesystem::is_directory(path, missing))
    return ListFiles(path, extensions, context);
  const bool wanted =
      std::ranges::count(extensions, absl::AsciiStrToLower(path.extension().string())) > 0;
  return wanted ? std::vector{path} : std::vector<Path>();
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
    ASSIGN_OR_RETURN(inputs.samples,
                     OpenTableInputs(file, settings.csv(), trained.table(), context));
    return inputs;
  }
  ASSIGN_OR_RETURN(const std::vector<Path> images, FilesAt(path, kImageExtensions, context));
  ASSIGN_OR_RETURN(const std::vector<Path> saved, FilesAt(path, kSampleExtensions, context));
  const bool use_saved = !saved.empty() && (images.empty() || settings.has_sample_folder());
  for (const Path& file : use_saved ? saved : images)
    inputs.names.push_back(file == path ? file.filename() : file.lexically_relative(path));
  v1::Data::ImageFolder look = settings.image_folder();
  look.set_grayscale(trained.shape(0) == 1);
  v1::Data::Hdf5 arrays = settings.hdf5();
  if (!arrays.has_inputs()) arrays.set_inputs("x");
  const bool hdf5 = settings.has_hdf5() || path.extension() == ".h5" || path.extension() == ".hdf5";
  if (inputs.names.empty() && !hdf5 &&
      path.filename().string().find("ubyte") == std::string::npos) {
    return absl::InvalidArgumentError(
        path.string() + " has no JPEG, PNG or .pt files, and is not an HDF5 or IDX file.");
  }
  ASSIGN_OR_RETURN(inputs.samples, use_saved         ? OpenSampleFiles(saved, context)
                                   : !images.empty() ? OpenImages(images, look)
                                   : hdf5            ? OpenHdf5Inputs(path, arrays)
                                                     : OpenIdxInputs(path));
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
