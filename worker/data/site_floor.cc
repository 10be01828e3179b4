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

// The most that the whole job reads of a shard.
double RowsDrawnOn(const v1::JobSpec& spec, size_t rows) {
  const RoundWork work = WorkPerRound(spec);
  if (work.epochs > 0 || EpochsTogether(spec) > 0) return static_cast<double>(rows);
  return std::min(static_cast<double>(rows), static_cast<double>(work.steps) * spec.batch_size() *
                                                 static_cast<double>(TotalRounds(spec)));
}

// Each class of an image folder is named by its folder.
absl::Status CheckFolderNames(const Dataset& data, uint32_t min_rows) {
  std::vector<uint64_t> rows(data.class_names.size());
  for (const Samples* part : {&data.train, &data.test, &data.validation}) {
    for (const int32_t label : part->labels) ++rows[label];
  }
  // An empty folder declares its class.
  if (std::ranges::none_of(rows, [&](uint64_t count) { return count > 0 && count < min_rows; }))
    return absl::OkStatus();
  return BelowFloor("a class's folder would be named that has", min_rows,
                    "Leave that folder empty");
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
    // Classes that are only numbered say no more than how many there are.
    size_t number = 0;
    const bool numbered = absl::SimpleAtoi(classes.words[i].key(), &number) &&
                          number <= std::max<size_t>(9, classes.words.size());
    if (classes.rows[i] < min_rows && !numbered) {
      return BelowFloor("a class would be named that has", min_rows,
                        "List the classes in data.csv.classes");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckRowFloor(const v1::JobSpec& spec, const Dataset& data, uint32_t min_rows) {
  if (data.train.size() > 0 && RowsDrawnOn(spec, data.train.size()) < min_rows) {
    return BelowFloor("the job would train on", min_rows,
                      "Raise data.limit or the steps, lower evaluation.holdout");
  }
  if (spec.data().has_image_folder()) return CheckFolderNames(data, min_rows);
  if (!data.table) return absl::OkStatus();
  for (const v1::Column& column : data.table->columns()) {
    if (column.count() == 0 || column.count() >= min_rows) continue;
    return BelowFloor(absl::StrCat("the mean of column ", Quoted(column.name()), " would describe"),
                      min_rows, "List it in data.csv.ignore");
  }
  return absl::OkStatus();
}

}  // namespace regatta
