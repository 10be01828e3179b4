// A table's cells as numbers.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "worker/native/data/class_book.h"
#include "worker/native/data/table_plan.h"

namespace regatta {

// Each value is a number, a category's place in its column's vocabulary, or NaN for a missing cell.
struct Cells {
  std::vector<TableColumn> columns;
  std::shared_ptr<const double> values;
  // Each row's SampleReader::Digest. Empty unless rows are to be held out.
  std::vector<uint32_t> digests;

  std::span<const double> Row(size_t row) const {
    return {values.get() + row * columns.size(), columns.size()};
  }
};

struct StoredTable {
  std::shared_ptr<const Cells> cells;
  // These samples have no reader yet.
  Samples samples;
  uint32_t crc = 0;
  // What was passed over: rows without a label, and lines above the header.
  size_t unlabelled = 0;
  size_t titles = 0;
};

// Surveys a CSV file, and then reads its cells into a temporary file. Without a label in the plan,
// `classes` is null and every row is kept. Errors name the file and the line.
absl::StatusOr<StoredTable> StoreTable(const Path& path, bool training, const DataContext& context,
                                       TablePlan& plan, ClassBook* classes);

}  // namespace regatta
