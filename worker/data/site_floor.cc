#include "worker/data/site_floor.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

// It does not say how many there are, which for one or two is a fact about those rows.
absl::Status BelowFloor(std::string_view what, uint32_t min_rows, std::string_view remedy) {
  return absl::PermissionDeniedError(absl::StrCat(what, " fewer than ", min_rows,
                                                  " of this site's rows. ", remedy,
                                                  ", or have the site lower its --min-rows."));
}

// The most that the whole job reads of these rows.
double RowsDrawnOn(const v1::JobSpec& spec, size_t rows) {
  const RoundWork work = WorkPerRound(spec);
  if (work.epochs > 0 || EpochsTogether(spec) > 0) return static_cast<double>(rows);
  const uint32_t shards = HasOwners(spec) ? 1 : spec.workers().count();
  return std::min(static_cast<double>(rows), static_cast<double>(work.steps) * spec.batch_size() *
                                                 shards * static_cast<double>(TotalRounds(spec)));
}

// The paths that the job names for its samples.
size_t SamplePaths(const v1::JobSpec& spec) {
  v1::JobSpec data_alone;
  *data_alone.mutable_data() = spec.data();
  return DataPathsOf(data_alone).size();
}

// Classes that are only numbered say no more than how many there are.
bool IsMereNumbering(size_t number, size_t classes) {
  return number <= std::max<size_t>(9, classes);
}

std::vector<uint64_t> RowsByClass(const v1::JobSpec& spec, const Dataset& data) {
  std::vector<uint64_t> train(data.classes);
  std::vector<uint64_t> test(data.classes);
  for (const int32_t label : data.train.labels) ++train[label];
  for (const int32_t label : data.test.labels) ++test[label];
  // The job may have named the same files twice.
  const bool named = SamplePaths(spec) > 1;
  for (size_t i = 0; i < train.size(); ++i)
    train[i] = named ? std::max(train[i], test[i]) : train[i] + test[i];
  return train;
}

}  // namespace

void NameCategories(const TableColumn& own, uint32_t min_rows, v1::Column& column) {
  const Vocabulary& vocabulary = own.vocabulary;
  for (size_t i = 0; i < vocabulary.words.size(); ++i) {
    if (vocabulary.closed || vocabulary.rows[i] >= min_rows)
      column.add_categories(vocabulary.words[i].key());
  }
  if (const size_t rare = vocabulary.words.size() - column.categories_size(); rare > 0) {
    std::cerr << absl::StrCat(
        "column ", Quoted(own.name), ": leaving out ", Counted(rare, "value"), " that fewer than ",
        min_rows, " rows share. To use such values, list them in data.csv.categories\n");
  }
}

absl::Status CheckClassNames(const TableColumn& label, uint32_t min_rows) {
  const Vocabulary& classes = label.vocabulary;
  for (size_t i = 0; !classes.closed && i < classes.words.size(); ++i) {
    size_t number = 0;
    const bool numbered = absl::SimpleAtoi(classes.words[i].key(), &number) &&
                          IsMereNumbering(number, classes.words.size());
    if (classes.rows[i] < min_rows && !numbered) {
      return BelowFloor("a class would be named that has", min_rows,
                        "List the classes in data.csv.classes");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckOtherClasses(const v1::JobSpec& spec, const Dataset& data, uint32_t min_rows) {
  if (SamplePaths(spec) == 0 || data.table || data.classes == 0 || data.train.text.bytes != nullptr)
    return absl::OkStatus();
  const std::vector<uint64_t> rows = RowsByClass(spec, data);
  // An empty folder declares its class.
  const auto rare = [&](uint64_t count) { return count > 0 && count < min_rows; };
  if (!data.class_names.empty() && std::ranges::any_of(rows, rare)) {
    return BelowFloor("a class's folder would be named that has", min_rows,
                      "Leave that folder empty");
  }
  // The number of classes gives away the largest label, which could be an age or an income.
  const size_t present = rows.size() - std::ranges::count(rows, 0U);
  if (data.class_names.empty() && rare(rows.back()) && !IsMereNumbering(rows.size() - 1, present)) {
    return BelowFloor("the largest label would be named, and it is that of", min_rows,
                      "Number the classes without gaps");
  }
  return absl::OkStatus();
}

bool HasFloor(const v1::JobSpec& spec) { return IsLocal(spec) || SamplePaths(spec) > 0; }

absl::Status CheckReferenceFloor(const Samples& reference, uint32_t min_rows) {
  if (!IsTooFew(reference, reference.size(), min_rows)) return absl::OkStatus();
  return BelowFloor("trust.predictions would be about", min_rows, "Raise its batches");
}

absl::Status CheckRowFloor(const v1::JobSpec& spec, const Dataset& data, uint32_t min_rows) {
  if (data.train.size() > 0 && RowsDrawnOn(spec, data.train.size()) < min_rows) {
    return BelowFloor("the job would train on", min_rows,
                      "Raise data.limit or the steps, lower evaluation.holdout");
  }
  if (!data.table) return absl::OkStatus();
  for (const v1::Column& column : data.table->columns()) {
    if (column.count() == 0 || column.count() >= min_rows) continue;
    return BelowFloor(absl::StrCat("the mean of column ", Quoted(column.name()), " would describe"),
                      min_rows, "List it in data.csv.ignore");
  }
  return absl::OkStatus();
}

}  // namespace regatta
