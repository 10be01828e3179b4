#include "worker/data/sample_folder.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/tensor/dtype.h"
#include "worker/data/folders.h"
#include "worker/data/labels.h"
#include "worker/data/partition.h"
#include "worker/data/watched_files.h"

namespace regatta {
namespace {

constexpr size_t kMaxFileBytes = 1 << 30;

class FileReader final : public SampleReader {
 public:
  FileReader(const std::vector<Path>& files, const DataContext& context)
      : files_(files), decode_(context.decode_sample) {}

  // The first file sets the shape of the others.
  absl::StatusOr<std::vector<uint32_t>> FindShape() {
    ASSIGN_OR_RETURN(const SavedSample first, Decode(0));
    return shape_ = first.shape;
  }

  absl::StatusOr<SavedSample> Decode(uint32_t row) const {
    ASSIGN_OR_RETURN(const std::string bytes, ReadWholeFile(files_[row], kMaxFileBytes));
    RETURN_IF_ERROR(files_.Check(row));
    absl::StatusOr<SavedSample> sample = decode_(bytes);
    RETURN_IF_ERROR(Prefixed(files_[row], sample.status()));
    if (shape_.empty() || sample->shape == shape_) return sample;
    return absl::InvalidArgumentError(absl::StrCat(files_[row], " has an input of ",
                                                   DescribeShape(sample->shape), ", but ",
                                                   files_[0], " has ", DescribeShape(shape_), "."));
  }

  absl::Status Read(uint32_t row, std::optional<uint64_t> /*seed*/,
                    std::span<float> out) const override {
    ASSIGN_OR_RETURN(const SavedSample sample, Decode(row));
    std::ranges::copy(sample.values, out.begin());
    return absl::OkStatus();
  }

 private:
  StampedFiles files_;
  decltype(DataContext::decode_sample) decode_;
  std::vector<uint32_t> shape_;
};

absl::StatusOr<std::shared_ptr<FileReader>> OpenFiles(const std::vector<Path>& files,
                                                      const DataContext& context,
                                                      Samples& samples) {
  auto reader = std::make_shared<FileReader>(files, context);
  ASSIGN_OR_RETURN(samples.shape, reader->FindShape());
  samples.rows = FirstIndices(files.size());
  samples.reader = reader;
  return reader;
}

absl::Status ReadFolder(const v1::JobSpec& spec, const Path& folder, const DataContext& context,
                        Dataset& data, Samples& part) {
  ASSIGN_OR_RETURN(const std::vector<Path> files, ListFiles(folder, kSampleExtensions, context));
  if (files.empty()) return absl::InvalidArgumentError(folder.string() + " has no .pt files.");
  ASSIGN_OR_RETURN(const auto reader, OpenFiles(files, context, part));
  for (const uint32_t row : part.rows) {
    ASSIGN_OR_RETURN(const SavedSample sample, reader->Decode(row));
    if (sample.label.empty())
      return absl::InvalidArgumentError(files[row].string() +
                                        " has no label. Save (input, label).");
    RETURN_IF_ERROR(Prefixed(files[row].string(),
                             AddLabel(spec, sample.label, sample.whole_label, data, part)));
    data.pixels = sample.pixels;
    data.crc = Crc32(
        {reinterpret_cast<const char*>(sample.values.data()), sample.values.size() * sizeof(float)},
        data.crc);
    context.tick();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Samples> OpenSampleFiles(const std::vector<Path>& files,
                                        const DataContext& context) {
  Samples samples;
  RETURN_IF_ERROR(OpenFiles(files, context, samples).status());
  samples.labels.resize(files.size());
  return samples;
}

absl::StatusOr<Dataset> LoadSampleFolder(const v1::JobSpec& spec, const DataContext& context) {
  const v1::Data::SampleFolder& settings = spec.data().sample_folder();
  ASSIGN_OR_RETURN(const SplitFolders splits,
                   FindSplits(settings.path(), settings.test_path(), context));
  Dataset data;
  RETURN_IF_ERROR(ReadFolder(spec, splits.train, context, data, data.train));
  if (splits.test.empty()) {
    HoldOut(spec, data);
  } else {
    RETURN_IF_ERROR(ReadFolder(spec, splits.test, context, data, data.test));
  }
  return data;
}

}  // namespace regatta
