#include "worker/native/data/sources.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "common/job/traits.h"
#include "worker/native/data/builtin.h"
#include "worker/native/data/csv_source.h"
#include "worker/native/data/hdf5_source.h"
#include "worker/native/data/idx.h"
#include "worker/native/data/image_folder.h"
#include "worker/native/data/labels.h"
#include "worker/native/data/sample_folder.h"
#include "worker/native/data/site_floor.h"
#include "worker/native/data/subset.h"
#include "worker/native/data/synthetic.h"
#include "worker/native/data/text_source.h"
#include "worker/native/data/tokens.h"

namespace regatta {
namespace {

using Source = absl::StatusOr<Dataset> (*)(const v1::JobSpec&, const DataContext&);

Source FindSource(std::string_view kind) {
  const std::map<std::string_view, Source> sources = {{"builtin", LoadBuiltin},
                                                      {"csv", LoadCsv},
                                                      {"hdf5", LoadHdf5},
                                                      {"idx", LoadIdx},
                                                      {"image_folder", LoadImageFolder},
                                                      {"sample_folder", LoadSampleFolder},
                                                      {"synthetic", LoadSynthetic},
                                                      {"text", LoadText},
                                                      {"tokens", LoadTokens}};
  return sources.contains(kind) ? sources.at(kind) : nullptr;
}

// Checks what only the files can tell: that the shapes agree with each other and with `normalize`.
absl::Status CheckFit(const v1::JobSpec& spec, const Dataset& data) {
  if (data.test.size() > 0 && data.test.shape != data.train.shape) {
    return absl::InvalidArgumentError(
        absl::StrCat("its test samples have the shape ", DescribeShape(data.test.shape),
                     ", but its training samples ", DescribeShape(data.train.shape), "."));
  }
  const v1::Data::Normalize& normalize = spec.data().normalize();
  for (const int size : {normalize.mean_size(), normalize.std_size()}) {
    if (size <= 1 || std::cmp_equal(size, data.train.shape[0])) continue;
    return absl::InvalidArgumentError(absl::StrCat("data.normalize has ", size,
                                                   " values, but the data has ",
                                                   Counted(data.train.shape[0], "channel"), "."));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Dataset> LoadDataset(const v1::JobSpec& spec, const DataContext& context) {
  const Source load = FindSource(KindOf(spec.data()));
  if (load == nullptr) return absl::UnimplementedError("this worker does not know the job's data.");
  ASSIGN_OR_RETURN(Dataset data, load(spec, context));
  RETURN_IF_ERROR(CheckFit(spec, data));
  RETURN_IF_ERROR(NameClasses(spec, context.min_rows, data));
  if (spec.data().has_limit() && spec.data().limit() < data.train.size())
    data.train = Subset(data.train, FirstIndices(spec.data().limit()));
  data.found.set_format(kDataFormat);
  return data;
}

absl::Status EncodeInputs(const v1::DataSummary& agreed, Samples& samples) {
  if (!agreed.has_table() || samples.reader == nullptr) return absl::OkStatus();
  samples.shape.assign(agreed.shape().begin(), agreed.shape().end());
  ASSIGN_OR_RETURN(samples.reader, samples.reader->Encoded(agreed.table()));
  return absl::OkStatus();
}

absl::Status Encode(const v1::DataSummary& agreed, Dataset& data) {
  std::map<std::string_view, int32_t> numbers;
  for (const v1::ClassName& name : agreed.class_names())
    numbers.emplace(name.key(), numbers.size());
  const bool named = !data.found.class_names().empty();
  for (Samples* part : {&data.train, &data.test, &data.validation}) {
    RETURN_IF_ERROR(EncodeInputs(agreed, *part));
    if (!named) continue;
    for (int32_t& label : part->labels) {
      if (label != kIgnoredLabel) label = numbers.at(data.found.class_names(label).key());
    }
  }
  if (named) *data.found.mutable_class_names() = agreed.class_names();
  return absl::OkStatus();
}

}  // namespace regatta
