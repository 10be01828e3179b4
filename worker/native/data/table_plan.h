// Which columns of a table are read, and what the job declares of them.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "worker/native/data/dataset.h"
#include "worker/native/data/vocabulary.h"
#include "worker/native/text/csv.h"

namespace regatta {

struct TableColumn {
  // The cells of a kSkipped column are not kept.
  enum class Kind { kUnknown, kNumbers, kCategories, kSkipped };

  // The name is in the same form as in v1::Column.
  std::string name;
  Kind kind = Kind::kUnknown;

  // What the job says of the column: `chosen` if it is among `features`, `declared` if it is in
  // `categories`, and `closed` if all its categories are listed there.
  bool chosen = false;
  bool declared = false;
  bool closed = false;
  std::map<std::string, std::string> replace = {};

  // What the training file shows. The first three are as in v1::Column.
  bool identifier = false;
  bool row_number = false;
  std::string unit = {};
  Vocabulary vocabulary = {};
  // For each word of the vocabulary: how many rows have it.
  std::vector<uint64_t> rows = {};
  // For a column of numbers: how many of its cells are not numbers.
  uint64_t words = 0;
  // The cells of `replace` that some file has.
  std::set<std::string> replaced = {};

  // The column's index in the file in hand.
  size_t index = 0;

  // The column's cell in `row`, after `replace`.
  std::string_view CellOf(const std::vector<std::string>& row);
};

// How a table is to be read. PlanTable starts it from the job, and reading each file adds what that
// file shows.
struct TablePlan {
  const v1::Data::Csv& settings;
  bool format0 = false;
  // Sorted by name.
  std::vector<TableColumn> features = {};
  // False for new samples for a trained model, which have no label.
  bool has_label = false;
  TableColumn label = {};
  // The number of columns in the training file, if that file has no header. Otherwise zero.
  size_t width = 0;
  // The job's settings that match nothing in the file, as in DataSummary.
  std::vector<std::string> unmatched = {};
  // Whether the job gives the label by name and not by number, and whether it gives every column
  // that it uses by name.
  bool names_label = true;
  bool names_all = false;
  // These two are as in v1::Table, for the files that have been read so far.
  bool decimal_comma = false;
  bool doubtful_points = false;
};

// The columns of the training file that the job asks for. Errors here name the line, and not the
// file.
absl::StatusOr<TablePlan> PlanTable(const Path& path, const v1::Data::Csv& settings,
                                    const DataContext& context);
// The columns of a trained model's inputs.
TablePlan PlanInputs(const v1::Data::Csv& settings, const v1::DataSummary& trained);

// Opens a file, and finds the plan's columns in it.
absl::StatusOr<CsvReader> OpenTable(const Path& path, TablePlan& plan);

}  // namespace regatta
