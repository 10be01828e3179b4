#include "common/privacy/summands.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/job/class_weights.h"
#include "common/job/metric_sums.h"
#include "common/privacy/wide_numbers.h"

namespace regatta {
namespace {

using Numbers = std::vector<long double>;

constexpr std::string_view kMeanPrefix = "mean/";
constexpr std::string_view kCountsPrefix = "counts/";

// Zeros stand for a list that is absent or too short.
Numbers ListOf(const Summands& summands, const std::string& name, size_t least) {
  Numbers list = summands.contains(name) ? summands.at(name) : Numbers();
  list.resize(std::max(list.size(), least));
  return list;
}

uint64_t AsCount(long double value) {
  return value > 0 && value < 0x1p62L ? std::llround(value) : 0;
}
double AsDouble(long double value) { return static_cast<double>(value); }
long double AsWide(uint64_t count) { return static_cast<long double>(count); }

// How many values there are, their mean, and the sum of their squared distances from it.
struct Spread {
  long double count = 0;
  long double mean = 0;
  long double squared_deviation = 0;

  // Appends the count, the sum, and the sum of the squares.
  void AppendTo(Numbers& list) const {
    list.insert(list.end(), {count, count * mean, squared_deviation + count * mean * mean});
  }

  static Spread Of(std::span<const long double> sums) {
    const long double mean = sums[0] > 0 ? sums[1] / sums[0] : 0;
    const long double squares = sums[2] - sums[1] * mean;
    // What is left of a constant column is rounding.
    return {sums[0], mean, squares < sums[2] * 1e-17L ? 0 : squares};
  }
};

void AddOutputs(const v1::OutputCounts& outputs, Summands& summands) {
  summands["outputs"] = {AsWide(outputs.samples()), outputs.multi_label() ? 1.0L : 0.0L};
  for (const v1::OutputCounts::Class& one : outputs.classes()) {
    for (const uint64_t count : {one.actual(), one.predicted(), one.hits()})
      summands["classes"].push_back(AsWide(count));
  }
  for (const v1::OutputCounts::Target& one : outputs.targets()) {
    Numbers& list = summands["targets"];
    list.insert(list.end(), {one.absolute_error(), one.squared_error()});
    Spread{AsWide(outputs.samples()), one.mean(), one.squared_deviation()}.AppendTo(list);
  }
}

v1::OutputCounts OutputsOfSummands(const Summands& total) {
  v1::OutputCounts outputs;
  const Numbers general = ListOf(total, "outputs", 2);
  outputs.set_samples(AsCount(general[0]));
  outputs.set_multi_label(general[1] > 0);
  const Numbers classes = ListOf(total, "classes", 0);
  for (size_t at = 0; at + 3 <= classes.size(); at += 3) {
    v1::OutputCounts::Class& one = *outputs.add_classes();
    one.set_actual(AsCount(classes[at]));
    one.set_predicted(AsCount(classes[at + 1]));
    one.set_hits(AsCount(classes[at + 2]));
  }
  const Numbers targets = ListOf(total, "targets", 0);
  for (size_t at = 0; at + 5 <= targets.size(); at += 5) {
    v1::OutputCounts::Target& one = *outputs.add_targets();
    const Spread spread = Spread::Of(std::span(targets).subspan(at + 2));
    one.set_absolute_error(AsDouble(targets[at]));
    one.set_squared_error(AsDouble(targets[at + 1]));
    one.set_mean(AsDouble(spread.mean));
    one.set_squared_deviation(AsDouble(spread.squared_deviation));
  }
  return outputs;
}

void AppendColumn(const v1::Column& column, Numbers& list) {
  const long double count = AsWide(column.count());
  Spread{count, column.mean(), column.variance() * count}.AppendTo(list);
}

void SetColumn(std::span<const long double> sums, v1::Column& column) {
  // A column with a count is one of numbers, and any other one of categories.
  if (column.count() == 0) return;
  const Spread spread = Spread::Of(sums);
  column.set_count(std::max<uint64_t>(AsCount(spread.count), 1));
  column.set_mean(AsDouble(spread.mean));
  column.set_variance(AsDouble(spread.squared_deviation / AsWide(column.count())));
}

}  // namespace

std::string NameOfSum(const v1::Task& task) {
  if (task.has_train()) return absl::StrCat("round ", task.train().round());
  if (task.has_evaluate()) return absl::StrCat("the evaluation of round ", task.evaluate().round());
  return "the data's statistics";
}

SummandShape ShapeOf(const Summands& summands) {
  SummandShape shape;
  for (const auto& [name, list] : summands) shape[name] = list.size();
  return shape;
}

std::string PackSummands(const Summands& summands, const SummandShape& shape) {
  std::string packed;
  for (const auto& [name, length] : shape) {
    const Numbers list = ListOf(summands, name, length);
    const bool finite =
        std::ranges::all_of(list, [](long double value) { return std::abs(value) < kLargestWide; });
    for (size_t i = 0; i < length; ++i) AppendWide(finite ? list[i] : 0, packed);
    AppendWide(finite ? 0 : 1, packed);
  }
  return packed;
}

size_t PackedBytes(const SummandShape& shape) {
  size_t numbers = 0;
  for (const auto& [name, length] : shape) numbers += size_t{length} + 1;
  return numbers * kWideBytes;
}

Summands UnpackSummands(std::string_view packed, const SummandShape& shape) {
  Summands summands;
  for (size_t next = 0; const auto& [name, length] : shape) {
    Numbers& list = summands[name];
    while (list.size() < length) list.push_back(WideAt(packed, next++));
    if (WideAt(packed, next++) != 0) std::ranges::fill(list, NAN);
  }
  return summands;
}

Summands SummandsOfResult(const v1::TaskResult& result) {
  Summands summands = {{"samples", {AsWide(result.samples())}}, {"loss", {result.loss_sum()}}};
  if (result.has_correct()) summands["correct"] = {AsWide(result.correct())};
  for (const auto& [name, sum] : result.metrics()) {
    if (IsMean(sum)) {
      summands[absl::StrCat(kMeanPrefix, name)] = {sum.sum(), sum.weight()};
    } else {
      summands[absl::StrCat(kCountsPrefix, name)].assign(sum.counts().begin(), sum.counts().end());
    }
  }
  if (result.has_outputs()) AddOutputs(result.outputs(), summands);
  return summands;
}

v1::TaskResult ResultOfSummands(const Summands& total) {
  v1::TaskResult result;
  result.set_samples(AsCount(ListOf(total, "samples", 1)[0]));
  result.set_loss_sum(AsDouble(ListOf(total, "loss", 1)[0]));
  if (total.contains("correct")) result.set_correct(AsCount(ListOf(total, "correct", 1)[0]));
  for (const auto& [key, list] : total) {
    std::string_view name = key;
    if (absl::ConsumePrefix(&name, kMeanPrefix) && list.size() == 2) {
      AddToMean(AsDouble(list[0]), AsDouble(list[1]), (*result.mutable_metrics())[name]);
    } else if (absl::ConsumePrefix(&name, kCountsPrefix)) {
      for (const long double count : list)
        (*result.mutable_metrics())[name].add_counts(AsDouble(count));
    }
  }
  if (total.contains("outputs")) *result.mutable_outputs() = OutputsOfSummands(total);
  return result;
}

bool TellsOfLabels(std::string_view name) {
  return name == "outputs" || name == "classes" || name == "targets" ||
         name.starts_with(kCountsPrefix);
}

Summands SummandsOfData(const v1::DataSummary& own, const v1::DataSummary& agreed) {
  Summands summands = {{"samples", {AsWide(own.train_samples()), AsWide(own.test_samples())}}};
  v1::DataSummary alone = agreed;
  JoinClassCounts({{"", own}}, alone);
  for (const uint64_t count : alone.class_counts()) summands["classes"].push_back(AsWide(count));
  if (!agreed.has_table()) return summands;
  std::map<std::string_view, v1::Column> columns;
  for (const v1::Column& column : own.table().columns()) columns[column.name()] = column;
  for (const v1::Column& column : agreed.table().columns())
    AppendColumn(columns[column.name()], summands["columns"]);
  AppendColumn(own.table().target(), summands["columns"]);
  return summands;
}

void ApplySummands(const Summands& total, bool keep_table, v1::DataSummary& agreed) {
  const Numbers samples = ListOf(total, "samples", 2);
  agreed.set_train_samples(AsCount(samples[0]));
  agreed.set_test_samples(AsCount(samples[1]));
  agreed.set_statistics_withheld(false);
  const Numbers classes = ListOf(total, "classes", agreed.class_counts_size());
  for (int i = 0; i < agreed.class_counts_size(); ++i)
    agreed.set_class_counts(i, AsCount(classes[i]));
  if (keep_table || !agreed.has_table()) return;
  v1::Table& table = *agreed.mutable_table();
  const Numbers columns = ListOf(total, "columns", 3 * (table.columns().size() + size_t{1}));
  std::span<const long double> next = columns;
  for (v1::Column& column : *table.mutable_columns())
    SetColumn(std::exchange(next, next.subspan(3)), column);
  if (table.has_target()) SetColumn(next, *table.mutable_target());
}

}  // namespace regatta
