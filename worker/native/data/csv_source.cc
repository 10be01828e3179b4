#include "worker/native/data/csv_source.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/readings.h"
#include "common/job/traits.h"
#include "common/tensor/dtype.h"
#include "worker/native/data/cells.h"
#include "worker/native/data/holdout.h"
#include "worker/native/data/site_floor.h"
#include "worker/native/data/table_reader.h"

namespace regatta {
namespace {

// Updates the column's mean and variance by Welford's method.
void AddNumber(double value, v1::Column& column) {
  if (std::isnan(value)) return;
  column.set_count(column.count() + 1);
  const auto count = static_cast<double>(column.count());
  const double gap = value - column.mean();
  column.set_mean(column.mean() + gap / count);
  column.set_variance(column.variance() +
                      (gap * (value - column.mean()) - column.variance()) / count);
}

void Describe(const Cells& cells, const TablePlan& plan, uint32_t min_rows, Dataset& data) {
  v1::Table& table = *data.found.mutable_table();
  table.set_width(plan.width);
  table.set_decimal_comma(plan.decimal_comma);
  table.set_doubtful_points(plan.doubtful_points);
  std::vector<std::string> with_rare;
  for (const TableColumn& own : cells.columns) {
    v1::Column& column = *table.add_columns();
    column.set_name(own.name);
    column.set_identifier(own.identifier || own.kind == TableColumn::Kind::kSkipped);
    column.set_row_number(own.row_number);
    column.set_unit(own.unit);
    column.set_declared(own.declared && !plan.format0);
    for (const auto& [cell, text] : own.replace) {
      v1::Replacement& replacement = *column.add_replace();
      replacement.set_cell(cell);
      replacement.set_text(text);
    }
    // A column of nothing but "None" could as well be one of numbers.
    const bool blank = !own.declared && !plan.format0 &&
                       std::ranges::all_of(own.vocabulary.words(), IsPlaceholder);
    if (!own.identifier && !blank && !NameCategories(own, min_rows, column))
      with_rare.push_back(own.name);
    if (!own.closed) std::ranges::sort(*column.mutable_categories());
  }
  if (!with_rare.empty()) {
    data.found.add_notes(absl::StrCat(
        "categories that fewer than ", min_rows, " rows share count as missing in ",
        ListSome(with_rare),
        ", unless another site names them. To use them, list them in data.csv.categories"));
  }
  for (const uint32_t row : data.train.rows) {
    for (int i = 0; const double cell : cells.Row(row)) {
      const TableColumn& own = cells.columns[i];
      if (own.kind == TableColumn::Kind::kNumbers && !own.row_number)
        AddNumber(cell, *table.mutable_columns(i));
      ++i;
    }
  }
  for (const double target : data.train.targets) AddNumber(target, *table.mutable_target());
  if (table.has_target()) table.mutable_target()->set_name(plan.label.name);
}

// The columns that have gained categories since `before`.
std::vector<std::string> WithNewCategories(const std::vector<TableColumn>& before,
                                           const TablePlan& plan) {
  std::vector<std::string> names;
  for (size_t i = 0; i < before.size(); ++i) {
    if (!before[i].identifier && plan.features[i].vocabulary.size() > before[i].vocabulary.size())
      names.push_back(before[i].name);
  }
  return names;
}

// Warns of the categories that the inputs have added to a column of a trained model. One that is a
// known category in other letter case is an error, as it is in training.
absl::Status CheckNewCategories(const TableColumn& trained, const TableColumn& read) {
  const std::vector<std::string>& known = trained.vocabulary.words();
  const std::vector<std::string>& all = read.vocabulary.words();
  if (trained.identifier || all.size() == known.size()) return absl::OkStatus();
  const std::vector<std::string> unseen(all.begin() + std::ssize(known), all.end());
  std::map<std::string, std::string> by_folded;
  for (const std::string& word : known) by_folded.emplace(CaseFolded(word), word);
  for (const std::string& word : unseen) {
    const auto alike = by_folded.find(CaseFolded(word));
    if (alike == by_folded.end()) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(word), " in the column ", Quoted(read.name), " differs from the model's category ",
        Quoted(alike->second), " only in letter case. Write it as the model has it."));
  }
  std::cerr << "warning: the model has not seen " << ListSome(unseen) << " in the column "
            << Quoted(read.name) << ". Such cells count as missing.\n";
  return absl::OkStatus();
}

void AddUnmatchedCells(const TableColumn& column, v1::DataSummary& found) {
  for (const auto& [cell, text] : column.replace) {
    if (!column.replaced.contains(cell))
      found.add_unmatched(
          absl::StrCat("data.csv.replace: ", Quoted(cell), " of ", Quoted(column.name)));
  }
}

Samples TakeSamples(StoredTable& table, std::string_view where, v1::DataSummary& found) {
  NoteUnlabelled(table.unlabelled, where, found);
  if (table.titles > 0)
    found.add_notes(
        absl::StrCat("left out of the ", where,
                     " data, for standing above the header: ", Counted(table.titles, "line")));
  table.samples.reader = MakeTableReader(table.cells);
  return std::move(table.samples);
}

}  // namespace

absl::StatusOr<Dataset> LoadCsv(const v1::JobSpec& spec, const DataContext& context) {
  const v1::Data::Csv& settings = spec.data().csv();
  ASSIGN_OR_RETURN(const Path path, context.ResolveFile(settings.path()));
  absl::StatusOr<TablePlan> plan = PlanTable(path, settings, context);
  RETURN_IF_ERROR(Prefixed(path.string(), plan.status()));
  ClassBook classes(spec, context);
  ASSIGN_OR_RETURN(StoredTable train,
                   StoreTable(path, /*training=*/true, context, *plan, &classes));
  Dataset data;
  v1::DataSummary& found = data.found;
  data.train = TakeSamples(train, "training", found);
  uint32_t crc = train.crc;
  if (settings.has_test_path()) {
    ASSIGN_OR_RETURN(const Path test_path, context.ResolveFile(settings.test_path()));
    classes.BeginTest();
    ASSIGN_OR_RETURN(StoredTable test,
                     StoreTable(test_path, /*training=*/false, context, *plan, &classes));
    data.test = TakeSamples(test, "test", found);
    crc = JoinCrc32(crc, test.crc, 1);
    if (const auto names = WithNewCategories(train.cells->columns, *plan); !names.empty())
      found.add_notes("categories of " + ListSome(names) +
                      " that only the test data has count as missing");
  }
  found.mutable_unmatched()->Assign(plan->unmatched.begin(), plan->unmatched.end());
  // A site with a floor on rows does not tell whether one of its rows has a given cell.
  if (context.min_rows == 0) {
    AddUnmatchedCells(plan->label, found);
    for (const TableColumn& column : plan->features) AddUnmatchedCells(column, found);
  }
  classes.Finish(found);
  found.set_targets(settings.label_kind() == "number" ? 1 : 0);
  if (!settings.has_test_path()) RETURN_IF_ERROR(HoldOut(spec, context, data));
  // A job that hides its data under `privacy` must list its categories, so it is told of every
  // column that has any, however rare.
  Describe(*train.cells, *plan, HidesData(spec) ? 0 : context.min_rows, data);
  // The cells hold only the numbers of categories and classes, so their names are added to the
  // digest.
  for (const TableColumn& column : plan->features) {
    for (const std::string& word : column.vocabulary.words()) crc = Crc32(word + "\n", crc);
  }
  for (const v1::ClassName& name : found.class_names()) crc = Crc32(name.key() + "\n", crc);
  found.set_digest(crc);
  return data;
}

absl::StatusOr<Samples> OpenTableInputs(const Path& path, const v1::Data::Csv& settings,
                                        const v1::DataSummary& trained,
                                        const DataContext& context) {
  TablePlan plan = PlanInputs(settings, trained);
  if (plan.features.empty())
    return absl::InvalidArgumentError("the model's encoding has no columns.");
  const std::vector<TableColumn> before = plan.features;
  ASSIGN_OR_RETURN(StoredTable stored,
                   StoreTable(path, /*training=*/false, context, plan, nullptr));
  for (size_t i = 0; i < before.size(); ++i)
    RETURN_IF_ERROR(Prefixed(path.string(), CheckNewCategories(before[i], plan.features[i])));
  if (stored.titles > 0)
    std::cerr << "warning: passing over " << Counted(stored.titles, "line")
              << " above the header.\n";
  size_t width = 0;
  for (const v1::Column& column : trained.table().columns())
    width += std::max(1, column.categories_size());
  stored.samples.shape = {static_cast<uint32_t>(width)};
  ASSIGN_OR_RETURN(stored.samples.reader, MakeTableReader(stored.cells)->Encoded(trained.table()));
  return std::move(stored.samples);
}

}  // namespace regatta
