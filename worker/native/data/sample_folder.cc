#include "worker/native/data/sample_folder.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/tensor/dtype.h"
#include "worker/native/data/arrays.h"
#include "worker/native/data/folders.h"
#include "worker/native/data/format0.h"
#include "worker/native/data/holdout.h"
#include "worker/native/data/labels.h"
#include "worker/native/data/subset.h"
#include "worker/native/data/watched_files.h"

namespace regatta {
namespace {

constexpr size_t kMaxFileBytes = 1 << 30;

class FileReader final : public SampleReader {
 public:
  FileReader(const std::vector<Path>& files, const DataContext& context)
      : files_(files), decode_(context.decode_sample) {}

  // The first file sets the shape and the type of the others.
  absl::Status Start() {
    ASSIGN_OR_RETURN(first_, Decode(0));
    return absl::OkStatus();
  }
  const SavedSample& first() const { return first_; }

  absl::StatusOr<SavedSample> Decode(uint32_t row) const {
    ASSIGN_OR_RETURN(const std::string bytes, ReadWholeFile(files_[row], kMaxFileBytes));
    RETURN_IF_ERROR(files_.Check(row));
    absl::StatusOr<SavedSample> sample = decode_(bytes);
    RETURN_IF_ERROR(Prefixed(files_[row], sample.status()));
    const auto form = [](const SavedSample& one) {
      return DescribeShape(one.shape) + " " + one.type;
    };
    if (first_.type.empty() || (sample->shape == first_.shape && sample->type == first_.type))
      return sample;
    return absl::InvalidArgumentError(absl::StrCat(files_[row], " has an input of ", form(*sample),
                                                   ", but ", files_[0], " has ", form(first_),
                                                   "."));
  }

  static uint32_t DigestOf(const SavedSample& sample) {
    return Crc32({reinterpret_cast<const char*>(sample.values.data()),
                  sample.values.size() * sizeof(float)});
  }

  absl::StatusOr<uint32_t> Digest(uint32_t row) const override {
    ASSIGN_OR_RETURN(const SavedSample sample, Decode(row));
    return DigestOf(sample);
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
  SavedSample first_;
};

absl::StatusOr<std::shared_ptr<FileReader>> OpenFiles(const std::vector<Path>& files,
                                                      const DataContext& context,
                                                      Samples& samples) {
  auto reader = std::make_shared<FileReader>(files, context);
  RETURN_IF_ERROR(reader->Start());
  samples.shape = reader->first().shape;
  samples.reader = reader;
  return reader;
}

// Every file below a folder is a sample of it, so a split's folder there would be trained on.
absl::Status CheckHoldsNoSplit(const Path& folder, const std::vector<Path>& files) {
  for (const Path& file : files) {
    for (const Path& name : file.parent_path().lexically_relative(folder)) {
      const DataSplit split = SplitNamedIn(name.string());
      if (split != DataSplit::kTest && split != DataSplit::kValidation) continue;
      return absl::InvalidArgumentError(absl::StrCat(
          file.string(),
          " is in a folder that is named like a split, and would be trained on. Name the "
          "two splits' folders in data.sample_folder.path and test_path."));
    }
  }
  return absl::OkStatus();
}

// Reads the labels of one split, and returns the type of its inputs.
absl::StatusOr<std::string> ReadFolder(const SplitFolders& splits, bool test,
                                       const DataContext& context, ArrayLabels& labels,
                                       Dataset& data) {
  const Path& folder = test ? splits.test : splits.train;
  Samples& part = test ? data.test : data.train;
  Listing listing;
  RETURN_IF_ERROR(ListFiles(folder, kSampleExtensions, context, listing));
  std::vector<Path>& files = listing.samples;
  if (!test && context.format0 == nullptr) {
    // The test data may lie within the training data's folder.
    if (!splits.test.empty() && !LiesWithin(folder, splits.test))
      std::erase_if(files, [&](const Path& file) { return LiesWithin(file, splits.test); });
    RETURN_IF_ERROR(CheckHoldsNoSplit(folder, files));
  }
  if (files.empty()) return absl::InvalidArgumentError(folder.string() + " has no .pt files.");
  NoteOtherFiles(listing, test ? "test" : "training", data.found);
  ASSIGN_OR_RETURN(const auto reader, OpenFiles(files, context, part));
  for (uint32_t row = 0; row < files.size(); ++row, context.tick()) {
    ASSIGN_OR_RETURN(const SavedSample sample, reader->Decode(row));
    if (sample.label.empty())
      return absl::InvalidArgumentError(files[row].string() +
                                        " has no label. Save (input, label).");
    RETURN_IF_ERROR(
        Prefixed(files[row].string(), labels.Add(row, sample.label, sample.whole_label, part)));
    part.digests.resize(part.size(), FileReader::DigestOf(sample));
  }
  RETURN_IF_ERROR(labels.EndPart(test ? "test" : "training", part));
  return reader->first().type;
}

}  // namespace

absl::StatusOr<Samples> OpenSampleFiles(const std::vector<Path>& files, const v1::Data& settings,
                                        const v1::DataSummary& trained,
                                        const DataContext& context) {
  Samples samples;
  ASSIGN_OR_RETURN(const auto reader, OpenFiles(files, context, samples));
  samples.rows = FirstIndices(files.size());
  samples.labels.resize(files.size());
  RETURN_IF_ERROR(
      Prefixed(files[0].string(), PrepareArrays(settings, trained, reader->first().type, samples)));
  return samples;
}

absl::StatusOr<Dataset> LoadSampleFolder(const v1::JobSpec& spec, const DataContext& context) {
  const v1::Data::SampleFolder& settings = spec.data().sample_folder();
  Dataset data;
  ASSIGN_OR_RETURN(const SplitFolders splits,
                   FindSplits(settings.path(), settings.test_path(), context, data.found));
  ArrayLabels labels(spec, context, data.found);
  ASSIGN_OR_RETURN(*data.found.mutable_input_type(),
                   ReadFolder(splits, /*test=*/false, context, labels, data));
  std::string test_type;
  if (!splits.test.empty()) {
    ASSIGN_OR_RETURN(test_type, ReadFolder(splits, /*test=*/true, context, labels, data));
  }
  labels.Finish();
  RETURN_IF_ERROR(SettleArrays(spec, context, test_type, data));
  if (context.format0 != nullptr) RETURN_IF_ERROR(DigestValuesAsFormat0(/*most=*/SIZE_MAX, data));
  if (splits.test.empty()) RETURN_IF_ERROR(HoldOut(spec, context, data));
  return data;
}

}  // namespace regatta
