#include "common/job/withheld_data.h"

#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/job/description.h"
#include "common/job/readings.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

v1::Column FormOf(const v1::Column& own) {
  v1::Column column = own;
  const bool numbers = own.categories().empty() && !own.identifier() && !own.row_number();
  column.set_count(numbers ? 1 : 0);
  column.clear_mean();
  column.clear_variance();
  return column;
}

bool ListsCategories(const v1::JobSpec& job, const v1::Column& column) {
  for (const auto& [name, listed] : job.data().csv().categories()) {
    if (CaseFolded(absl::StripAsciiWhitespace(name)) == CaseFolded(column.name()))
      return !listed.values().empty();
  }
  return false;
}

absl::Status CheckListed(const v1::JobSpec& job, const v1::DataSummary& own) {
  const auto refuse = [](std::string_view what, std::string_view remedy) {
    return absl::FailedPreconditionError(
        absl::StrCat("with privacy, a site does not tell which ", what, " it has. List ", remedy,
                     ". `worker describe` shows them at the site."));
  };
  std::vector<std::string> unlisted;
  for (const v1::Column& column : own.table().columns()) {
    if (!column.categories().empty() && !ListsCategories(job, column))
      unlisted.push_back(column.name());
  }
  if (!unlisted.empty())
    return refuse("categories", "those of " + ListSome(unlisted) + " in data.csv.categories");
  if (own.classes() > 0 && !TrainingPathOf(job).empty() && !IsLanguageModel(job) &&
      DeclaredClasses(job).empty())
    return refuse("classes", "them in " + SourceName(job) + ".classes");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::DataSummary> WithholdStatistics(const v1::JobSpec& job,
                                                   const v1::DataSummary& own) {
  RETURN_IF_ERROR(CheckListed(job, own));
  const bool evaluates = !job.privacy().has_differential();
  // Only what is named here leaves the site.
  v1::DataSummary form;
  form.set_statistics_withheld(true);
  form.set_train_samples(1);
  form.set_test_samples(evaluates && own.test_samples() > 0 ? 1 : 0);
  form.set_evaluates_by_shard(evaluates && own.evaluates_by_shard());
  form.set_evaluation_withheld(evaluates && own.evaluation_withheld());
  form.mutable_class_counts()->Resize(own.class_counts_size(), 1);
  *form.mutable_shape() = own.shape();
  form.set_classes(own.classes());
  form.set_targets(own.targets());
  form.set_whole_targets(own.whole_targets());
  form.set_pixels(own.pixels());
  form.set_divide_by(own.divide_by());
  form.set_input_type(own.input_type());
  form.set_format(own.format());
  form.set_holdout(own.holdout());
  form.set_weights_digest(own.weights_digest());
  form.set_base_commit(own.base_commit());
  if (own.has_architecture()) *form.mutable_architecture() = own.architecture();
  *form.mutable_class_names() = own.class_names();
  for (const std::string& name : own.unmatched()) {
    if (name.starts_with("data.csv.ignore")) form.add_unmatched(name);
  }
  if (!RunsUserCode(job))
    form.add_notes("sites do not tell what they leave out. `worker describe` shows that at a site");
  if (!own.has_table()) return form;
  v1::Table& table = *form.mutable_table() = own.table();
  for (v1::Column& column : *table.mutable_columns()) column = FormOf(column);
  if (table.has_target()) *table.mutable_target() = FormOf(table.target());
  return form;
}

absl::Status ApplyGivenScales(const v1::JobSpec& job, v1::Table& table) {
  std::map<std::string, google::protobuf::ListValue> given;
  for (const auto& [name, scale] : job.privacy().differential().scales())
    given[CaseFolded(absl::StripAsciiWhitespace(name))] = scale;
  std::vector<std::string> lacking;
  const auto apply = [&](v1::Column& column) {
    if (column.count() == 0) return;
    const auto scale = given.extract(CaseFolded(column.name()));
    if (scale.empty()) return lacking.push_back(column.name());
    const double deviation = scale.mapped().values(1).number_value();
    column.set_mean(scale.mapped().values(0).number_value());
    column.set_variance(deviation * deviation);
  };
  for (v1::Column& column : *table.mutable_columns()) apply(column);
  if (table.has_target()) apply(*table.mutable_target());
  if (!given.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("privacy.differential.scales: ", ListSome({given.begin()->first}),
                     " is no numeric column of the data. Correct or remove it."));
  }
  if (lacking.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "privacy.differential.scales: sites do not tell their statistics, so give a rough mean and "
      "deviation for ",
      ListSome(lacking), R"(, in the form {"age": [50, 15]}.)"));
}

}  // namespace regatta
