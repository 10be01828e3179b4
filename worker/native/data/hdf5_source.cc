#include "worker/native/data/hdf5_source.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/tensor/dtype.h"
#include "worker/native/data/arrays.h"
#include "worker/native/data/format0.h"
#include "worker/native/data/hdf5_array.h"
#include "worker/native/data/holdout.h"
#include "worker/native/data/labels.h"
#include "worker/native/data/subset.h"
#include "worker/native/data/watched_files.h"
#include "worker/native/text/withheld.h"

namespace regatta {
namespace {

constexpr size_t kLabelValuesAtOnce = 1 << 16;
// How people name an array for each split.
constexpr std::array kSplitPatterns = {"NAME_SPLIT", "SPLIT_NAME", "SPLIT/NAME", "NAME/SPLIT"};

class Hdf5Reader final : public SampleReader {
 public:
  explicit Hdf5Reader(std::shared_ptr<Hdf5Array> inputs) : inputs_(std::move(inputs)) {}

  absl::Status Read(uint32_t row, std::optional<uint64_t> /*seed*/,
                    std::span<float> out) const override {
    RETURN_IF_ERROR(inputs_->Read(row, out));
    if (AllFinite(DType::kF32, {reinterpret_cast<const char*>(out.data()), out.size_bytes()}))
      return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat(inputs_->name(), " holds NaN or infinity in sample ", row, "."));
  }

  absl::StatusOr<uint32_t> Digest(uint32_t row) const override {
    std::vector<float> stored(inputs_->values());
    RETURN_IF_ERROR(Read(row, std::nullopt, stored));
    return Crc32({reinterpret_cast<const char*>(stored.data()), stored.size() * sizeof(float)});
  }

 private:
  std::shared_ptr<Hdf5Array> inputs_;
};

// A file, with the names in it.
struct Hdf5Contents {
  Path path;
  std::vector<std::string> names;
  bool confined = false;

  static absl::StatusOr<Hdf5Contents> Of(const Path& path, bool confined) {
    ASSIGN_OR_RETURN(std::vector<std::string> names, ListHdf5(path));
    return Hdf5Contents{path, std::move(names), confined};
  }

  // The file's own name for `name` of one of the splits, such as "X_train" for "x". Empty if it has
  // none, or several.
  std::string Find(const std::string& name, std::initializer_list<std::string_view> splits) const {
    for (const std::string_view split : splits) {
      // The job may name the training array itself.
      std::string twin = absl::StrReplaceAll(name, {{"train", split}});
      if (twin != name && Has(twin)) return twin;
      std::vector<std::string> found;
      for (const char* pattern : kSplitPatterns) {
        const std::string wanted = absl::StrReplaceAll(pattern, {{"NAME", name}, {"SPLIT", split}});
        std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& own) {
          return absl::EqualsIgnoreCase(own, wanted);
        });
      }
      if (!found.empty()) return found.size() == 1 ? found[0] : "";
    }
    return "";
  }

  bool Has(const std::string& name) const { return std::ranges::count(names, name) > 0; }
  std::string ForTraining(const std::string& name) const {
    return OrItself(name, Find(name, {"train"}));
  }
  std::string ForTest(const std::string& name) const {
    return Find(name, {"test", "val", "valid", "validation"});
  }
  std::string OrItself(const std::string& name, const std::string& other) const {
    return Has(name) || other.empty() ? name : other;
  }

  absl::StatusOr<std::shared_ptr<Hdf5Array>> Open(const std::string& name,
                                                  std::string_view field) const {
    absl::StatusOr<std::shared_ptr<Hdf5Array>> array = Hdf5Array::Open(path, name, confined);
    if (!absl::IsNotFound(array.status())) return array;
    return absl::InvalidArgumentError(absl::StrCat(array.status().message(), " Set data.hdf5.",
                                                   field, " to one of ", ListSome(names), "."));
  }
};

absl::StatusOr<Hdf5Contents> OpenContents(const std::string& name, const DataContext& context) {
  ASSIGN_OR_RETURN(const Path path, context.ResolveFile(name));
  RETURN_IF_ERROR(WatchFile(path));
  return Hdf5Contents::Of(path, !context.allow_any_path);
}

// The arrays of the training samples or of the test samples.
struct Hdf5Part {
  std::string inputs;
  std::string labels;
  // The prefix of the job's fields for these arrays: "" or "test_".
  std::string prefix;
};

// Reads the labels of one part, and returns the type of its inputs.
absl::StatusOr<std::string> ReadPart(const Hdf5Contents& file, const Hdf5Part& names,
                                     const DataContext& context, ArrayLabels& book, Samples& part) {
  ASSIGN_OR_RETURN(const auto inputs, file.Open(names.inputs, names.prefix + "inputs"));
  ASSIGN_OR_RETURN(const auto labels, file.Open(names.labels, names.prefix + "labels"));
  if (labels->size() != inputs->size()) {
    return absl::InvalidArgumentError(
        absl::StrCat(labels->name(), " has ", Counted(labels->size(), "label"), ", but there are ",
                     Counted(inputs->size(), "sample"), "."));
  }
  part = {.shape = inputs->shape(), .reader = std::make_shared<Hdf5Reader>(inputs)};
  const size_t width = labels->values();
  std::vector<double> block;
  for (size_t row = 0; row < labels->size(); context.tick()) {
    block.resize(std::min(std::max<size_t>(kLabelValuesAtOnce / width, 1), labels->size() - row) *
                 width);
    RETURN_IF_ERROR(labels->Read(row, std::span(block)));
    for (size_t at = 0; at < block.size(); at += width, ++row) {
      const absl::Status added =
          book.Add(row, std::span(block).subspan(at, width), labels->type() != "reals", part);
      if (!added.ok()) return Prefixed(absl::StrCat(labels->name(), ", sample ", row), added);
    }
  }
  RETURN_IF_ERROR(book.EndPart(names.prefix.empty() ? "training" : "test", part));
  return inputs->type();
}

// Finds the test arrays. Their names are empty if samples are to be held out.
absl::StatusOr<Hdf5Part> TestArrays(const v1::Data::Hdf5& settings, const Hdf5Contents& file,
                                    bool also_training, bool infer) {
  if (settings.has_test_inputs())
    return Hdf5Part{settings.test_inputs(), settings.test_labels(), "test_"};
  Hdf5Part found{file.ForTest(settings.inputs()), file.ForTest(settings.labels()), "test_"};
  if (infer && !found.inputs.empty() && !found.labels.empty()) {
    const std::string training = file.Find(settings.inputs(), {"train"});
    if (!also_training || training.empty() || !file.Has(settings.inputs())) return found;
    return absl::InvalidArgumentError(absl::StrCat(
        file.path.string(), " has both ", Quoted(settings.inputs()), " and ", Quoted(training),
        ", so the first may hold the test samples too. Name the training arrays in "
        "data.hdf5.inputs and labels."));
  }
  return settings.has_test_path() ? Hdf5Part{settings.inputs(), settings.labels(), "test_"}
                                  : Hdf5Part();
}

}  // namespace

absl::StatusOr<Dataset> LoadHdf5(const v1::JobSpec& spec, const DataContext& context) {
  const v1::Data::Hdf5& settings = spec.data().hdf5();
  Dataset data;
  ArrayLabels labels(spec, context, data.found);
  ASSIGN_OR_RETURN(const Hdf5Contents file, OpenContents(settings.path(), context));
  const Hdf5Part train{file.ForTraining(settings.inputs()), file.ForTraining(settings.labels()),
                       ""};
  ASSIGN_OR_RETURN(*data.found.mutable_input_type(),
                   ReadPart(file, train, context, labels, data.train));
  ASSIGN_OR_RETURN(const Hdf5Contents test_file,
                   settings.has_test_path() ? OpenContents(settings.test_path(), context) : file);
  ASSIGN_OR_RETURN(const Hdf5Part test, TestArrays(settings, test_file, test_file.path == file.path,
                                                   /*infer=*/context.format0 == nullptr));
  std::string test_type;
  if (!test.inputs.empty()) {
    ASSIGN_OR_RETURN(test_type, ReadPart(test_file, test, context, labels, data.test));
  }
  labels.Finish();
  std::vector<std::string> unused = file.names;
  std::erase_if(unused, [&](const std::string& name) {
    const auto holds = [&](const std::string& used) {
      return used == name || used == "/" + name || used.starts_with(name + "/");
    };
    return holds(train.inputs) || holds(train.labels) ||
           (test_file.path == file.path && (holds(test.inputs) || holds(test.labels)));
  });
  if (!unused.empty())
    data.found.add_notes("the HDF5 file also has " + FromData(ListSome(unused)) +
                         ", which the job does not read");
  RETURN_IF_ERROR(SettleArrays(spec, context, test_type, data));
  if (context.format0 != nullptr) RETURN_IF_ERROR(DigestValuesAsFormat0(/*most=*/64, data));
  if (test.inputs.empty()) RETURN_IF_ERROR(HoldOut(spec, context, data));
  return data;
}

absl::StatusOr<Samples> OpenHdf5Inputs(const Path& path, const v1::Data& settings,
                                       const v1::DataSummary& trained) {
  ASSIGN_OR_RETURN(const Hdf5Contents file, Hdf5Contents::Of(path, /*confined=*/false));
  const v1::Data::Hdf5& arrays = settings.hdf5();
  const std::string name = arrays.has_inputs() ? arrays.inputs() : "x";
  const std::string for_test = arrays.has_test_inputs() ? arrays.test_inputs() : file.ForTest(name);
  ASSIGN_OR_RETURN(const auto inputs, file.Open(file.Has(for_test) ? file.OrItself(name, for_test)
                                                                   : file.ForTraining(name),
                                                "inputs"));
  Samples samples{.shape = inputs->shape(),
                  .labels = std::vector<int32_t>(inputs->size()),
                  .reader = std::make_shared<Hdf5Reader>(inputs),
                  .rows = FirstIndices(inputs->size())};
  RETURN_IF_ERROR(
      Prefixed(inputs->name(), PrepareArrays(settings, trained, inputs->type(), samples)));
  return samples;
}

}  // namespace regatta
