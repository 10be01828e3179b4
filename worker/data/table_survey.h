// The first pass over a CSV file: which columns are used, and what each holds.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "worker/data/dataset.h"
#include "worker/text/csv.h"

namespace regatta {

// Categories that are found, and not declared.
inline constexpr size_t kMaxCategories = 256;

// The different words of a column, numbered as they are first met.
struct Vocabulary {
  std::vector<v1::ClassName> words;
  std::map<std::string, int32_t> numbers;
  // By word: the rows that have it.
  std::vector<uint64_t> rows;
  // It was declared, or is a trained model's.
  bool closed = false;

  // Adds the word unless it is closed. Nothing if it is not there.
  std::optional<int32_t> NumberOf(std::string_view cell);
};

struct TableColumn {
  enum class Kind { kUnknown, kNumbers, kCategories, kIdentifiers };

  // Folded.
  std::string name;
  Kind kind = Kind::kUnknown;
  Vocabulary vocabulary = {};
  // Its place in the file that was last surveyed.
  size_t index = 0;
};

struct TablePlan {
  // By name.
  std::vector<TableColumn> features;
  std::optional<TableColumn> label;
  // Of the file that was last surveyed.
  size_t width = 0;
  char decimal_mark = '.';
};

// Errors name the line, and not the file.
absl::StatusOr<CsvReader> OpenTable(const Path& path, const TablePlan& plan);

// The columns that the job asks for, with what it declares of them.
absl::StatusOr<TablePlan> PlanTable(const Path& path, const v1::Data::Csv& settings);

// Finds the plan's columns in the file, and its decimal mark. With `decide`, it settles their
// kinds.
absl::Status SurveyTable(const Path& path, const v1::Data::Csv& settings, bool decide,
                         const DataContext& context, TablePlan& plan);

// For a site: InvalidArgument if the label's name is a number or one of its own cells, unless the
// job has named every column.
absl::Status CheckHasHeader(const Path& path, const v1::Data::Csv& settings, const TablePlan& plan,
                            const DataContext& context);

}  // namespace regatta
