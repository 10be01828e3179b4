#include "worker/native/data/site_floor.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/description.h"
#include "common/job/readings.h"
#include "common/job/row_floor.h"

namespace regatta {
namespace {

// Whether a class's name is only a small number. Such names reveal no more than how many classes
// there are.
bool IsMereNumbering(const std::string& key, size_t classes) {
  size_t number = 0;
  return absl::SimpleAtoi(key, &number) && number <= std::max<size_t>(9, classes);
}

}  // namespace

bool NameCategories(const TableColumn& own, uint32_t min_rows, v1::Column& column) {
  for (int32_t i = 0; std::cmp_less(i, own.vocabulary.size()); ++i) {
    if (own.closed) {
      column.add_categories(own.vocabulary.words()[i]);
    } else if (own.rows[i] >= min_rows) {
      column.add_categories(own.vocabulary.KeyOf(i));
    }
  }
  return std::cmp_equal(column.categories_size(), own.vocabulary.size());
}

absl::Status NameClasses(const v1::JobSpec& spec, uint32_t min_rows, Dataset& data) {
  v1::DataSummary& found = data.found;
  if (TrainingPathOf(spec).empty() || IsLanguageModel(spec) || !DeclaredClasses(spec).empty() ||
      found.targets() > 0)
    return absl::OkStatus();
  std::vector<uint64_t> training(found.classes());
  std::vector<uint64_t> test(found.classes());
  const auto count = [](const Samples& part, std::vector<uint64_t>& rows) {
    for (const int32_t label : part.labels) {
      if (label != kIgnoredLabel) ++rows[label];
    }
  };
  count(data.train, training);
  count(data.test, found.holdout() > 0 ? training : test);
  size_t present = 0;
  for (size_t i = 0; i < training.size(); ++i) present += training[i] + test[i] > 0 ? 1 : 0;
  for (int i = 0; std::cmp_less(i, training.size()); ++i) {
    const bool named = !found.class_names().empty();
    const std::string key = named ? found.class_names(i).key() : absl::StrCat(i);
    // The counts are not added, since the job may have named the same files for training and for
    // testing.
    const uint64_t rows = std::max(training[i], test[i]);
    // The number of classes gives away the largest label, which could be an age or an income. An
    // empty folder declares its class.
    const bool told = named || std::cmp_equal(i + 1, training.size());
    if (told && rows > 0 && rows < min_rows && !IsMereNumbering(key, present)) {
      return BelowFloor(named ? "a class would be named that has"
                              : "the largest label would be named, and it is that of",
                        min_rows, "List the classes in " + SourceName(spec) + ".classes");
    }
    if (rows < min_rows || (rows == 0 && !named)) continue;
    v1::ClassRows& entry = *found.add_class_rows();
    entry.set_key(key);
    entry.set_training(training[i] == 1 && min_rows == 0 ? 1 : training[i] == 0 ? 0 : 2);
    entry.set_test(test[i] > 0);
  }
  return absl::OkStatus();
}

bool HasFloor(const v1::JobSpec& spec) { return IsLocal(spec) || !TrainingPathOf(spec).empty(); }

absl::Status CheckReferenceFloor(const Samples& reference, uint32_t min_rows) {
  if (!IsTooFew(reference, reference.size(), min_rows)) return absl::OkStatus();
  return BelowFloor("trust.predictions would be about", min_rows, "Raise its batches");
}

absl::Status CheckRowFloor(const Plan& plan, const Dataset& data, uint32_t min_rows) {
  RETURN_IF_ERROR(CheckTrainingFloor(plan, data.train.size(), min_rows));
  for (const v1::Column& column : data.found.table().columns()) {
    if (column.count() == 0 || column.count() >= min_rows) continue;
    return BelowFloor(absl::StrCat("the mean of column ", Quoted(column.name()), " would describe"),
                      min_rows, "List it in data.csv.ignore");
  }
  return absl::OkStatus();
}

}  // namespace regatta
