#include "common/job/description.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "common/job/readings.h"
#include "common/job/traits.h"
#include "common/json/print_message.h"
#include "common/json/read_message.h"

namespace regatta {
namespace {

constexpr int kColumnsExplained = 200;

std::vector<std::string> ClassNamesOf(const v1::DataSummary& data) {
  std::vector<std::string> names;
  for (const v1::ClassName& name : data.class_names()) names.push_back(name.spelling());
  return names;
}

Json Pick(const Json& object, std::initializer_list<const char*> names) {
  Json picked = Json::object();
  for (const char* name : names) picked[name] = object.value(name, Json());
  return picked;
}

std::string ExplainColumn(const v1::Column& column) {
  if (column.categories().empty()) {
    return absl::StrFormat("%s: numbers%s, with mean %g and deviation %g", Quoted(column.name()),
                           column.unit().empty() ? "" : " in " + Printable(column.unit()),
                           column.mean(), std::sqrt(column.variance()));
  }
  return absl::StrCat(Quoted(column.name()), ": the categories ",
                      ListSome({column.categories().begin(), column.categories().end()}));
}

std::string ExplainInputs(const v1::JobSpec& job, const v1::DataSummary& data) {
  if (IsLanguageModel(job)) {
    return absl::StrCat(Counted(job.data().sequence_length(), "token"),
                        data.input_type().empty() ? "" : ", stored as " + data.input_type());
  }
  std::string text = absl::StrCat("the shape [", absl::StrJoin(data.shape(), ", "), "]");
  if (!data.input_type().empty()) absl::StrAppend(&text, ", stored as ", data.input_type());
  if (job.data().hdf5().channels_last()) text += " with the channels last";
  if (DivisorOf(data) != 1) absl::StrAppend(&text, ", divided by ", DivisorOf(data));
  if (job.data().has_normalize()) text += ", normalised";
  const auto& columns = data.table().columns();
  for (int i = 0; i < std::min(columns.size(), kColumnsExplained); ++i)
    absl::StrAppend(&text, "\n  ", ExplainColumn(columns[i]));
  if (columns.size() > kColumnsExplained)
    absl::StrAppend(&text, "\n  and ", columns.size() - kColumnsExplained,
                    " more, which --json lists");
  return text;
}

std::string ExplainLabels(const v1::JobSpec& job, const v1::DataSummary& data) {
  if (IsLanguageModel(job)) return absl::StrCat("the next token, of ", data.classes());
  if (data.table().has_target()) return ExplainColumn(data.table().target());
  if (data.targets() > 0) return Counted(data.targets(), "number");
  if (data.class_names().empty()) return absl::StrCat("the classes 0 to ", data.classes() - 1);
  return absl::StrCat(data.classes(), " classes: ", ListSome(ClassNamesOf(data)));
}

}  // namespace

Json ScalingOf(const v1::Data::Normalize& normalize) {
  const auto list = [](const auto& values, double fallback) {
    return values.empty() ? Json::array({fallback})
                          : Json(std::vector(values.begin(), values.end()));
  };
  return {{"mean", list(normalize.mean(), 0)}, {"std", list(normalize.std(), 1)}};
}

std::string TrainingPathOf(const v1::JobSpec& job) {
  v1::JobSpec data_alone;
  *data_alone.mutable_data() = job.data();
  const std::vector<std::string> paths = DataPathsOf(data_alone);
  return paths.empty() ? "" : paths[0];
}

std::string PrintDescription(const v1::JobSpec& job, const v1::DataSummary& data) {
  if (RunsUserCode(job)) return "";
  Json json = {{"input_shape", std::vector(data.shape().begin(), data.shape().end())},
               {"classes", data.classes()}};
  if (!IsLanguageModel(job)) {
    // Format 0 does not mark `idx` and `builtin` data as pixels, so their divisor is given here.
    json["divide_by"] = job.data().has_idx() || job.data().has_builtin() ? 255 : DivisorOf(data);
    json.update(ScalingOf(job.data().normalize()));
  }
  if (data.targets() > 0) json["targets"] = data.targets();
  if (!data.class_names().empty()) json["class_names"] = ClassNamesOf(data);
  if (data.has_table())
    json["table"] = Json::parse(PrintMessage(data.table(), JsonStyle::kSettings));
  if (!data.input_type().empty()) json["input_type"] = data.input_type();
  if (data.whole_targets()) json["whole_targets"] = true;
  if (job.data().hdf5().channels_last()) json["channels_last"] = true;
  const v1::Data::ImageFolder& images = job.data().image_folder();
  if (images.has_resize()) json["resize"] = images.resize();
  if (!LabelMapOf(job).empty()) json["label_map"] = LabelMapOf(job);
  json["format"] = data.format();
  if (!TrainingPathOf(job).empty()) json["path"] = TrainingPathOf(job);
  if (data.format() == kDataFormat) json["holdout"] = data.holdout();
  json["train_samples"] = data.statistics_withheld() ? Json() : Json(data.train_samples());
  json["test_samples"] = data.statistics_withheld() ? Json() : Json(data.test_samples());
  json["notes"] = std::vector(data.notes().begin(), data.notes().end());
  return PrintDocument(json, 2) + "\n";
}

absl::StatusOr<Description> ParseDescription(std::string_view bytes) {
  ASSIGN_OR_RETURN(const std::string text, DecodeText(bytes));
  ASSIGN_OR_RETURN(Json saved, ParseDocument(text));
  if (!saved.is_object() || !saved["input_shape"].is_array() || saved["input_shape"].empty())
    return absl::InvalidArgumentError("preprocess.json has no input_shape.");
  Json fields = Pick(saved, {"classes", "targets", "table", "divide_by", "input_type",
                             "whole_targets", "format", "holdout"});
  fields["shape"] = saved["input_shape"];
  for (const Json& name : saved["class_names"])
    fields["class_names"].push_back({{"key", name}, {"spelling", name}});
  Description description;
  RETURN_IF_ERROR(ReadMessage(fields, description.data));
  RETURN_IF_ERROR(ReadMessage(Pick(saved, {"mean", "std"}), description.normalize));
  v1::Data::ImageFolder fields_of_source;
  RETURN_IF_ERROR(ReadMessage(Pick(saved, {"resize", "label_map"}), fields_of_source));
  description.resize = fields_of_source.resize();
  description.label_map = {fields_of_source.label_map().begin(),
                           fields_of_source.label_map().end()};
  if (saved["path"].is_string()) description.path = saved["path"];
  if (description.data.format() <= kDataFormat) return description;
  return absl::InvalidArgumentError("a newer Regatta wrote preprocess.json. Upgrade this one.");
}

std::string ExplainDescription(const v1::JobSpec& job, const v1::DataSummary& data) {
  std::string text = absl::StrCat(
      "Samples: ", data.train_samples(), " to train on, and ", data.test_samples(), " to test on",
      data.holdout() > 0 ? ", which are held out" : "", "\nInputs: ", ExplainInputs(job, data),
      "\nLabels: ", ExplainLabels(job, data), "\n");
  for (const std::string& note : data.notes())
    absl::StrAppend(&text, "Note: ", Printable(note), "\n");
  return text;
}

absl::Status TooMuchToDescribe(const v1::DataSummary& data) {
  return absl::FailedPreconditionError(
      absl::StrCat("the names of the data's columns, categories and classes take ",
                   FormatBytes(data.ByteSizeLong()), ", and the limit is ",
                   FormatBytes(kMaxSummaryBytes), ". Shorten them, or use fewer columns."));
}

}  // namespace regatta
