#include "worker/native/data/table_cells.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "common/tensor/dtype.h"
#include "worker/native/data/cells.h"
#include "worker/native/data/subset.h"
#include "worker/native/data/table_survey.h"
#include "worker/native/text/withheld.h"

namespace regatta {
namespace {

constexpr size_t kBufferedCells = 1 << 17;
constexpr size_t kMaxRows = std::numeric_limits<int32_t>::max();
// The square of this number still fits in a double.
constexpr double kLargestNumber = 1e100;

absl::Status CellError(const TableColumn& column, std::string_view cell, std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat(FromData(Quoted(Trimmed(cell))), " in column ",
                                                 Quoted(column.name), " ", problem));
}

// Makes a temporary file and removes its name, so that nothing is left once it is closed.
absl::StatusOr<File> CreateSpool(const Path& folder) {
  RETURN_IF_ERROR(MakeFolders(folder));
  const ScratchPath path(folder / absl::StrCat("table-", absl::Hex(UniqueNumber())));
  return File::OpenLocked(path.path(), /*wait=*/false);
}

absl::StatusOr<std::shared_ptr<const double>> Map(const File& file, size_t bytes) {
  void* start =
      mmap(nullptr, std::max<size_t>(bytes, 1), PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (start == MAP_FAILED) return FileError(errno, "map", file.path());
  return std::shared_ptr<const double>(static_cast<double*>(start), [bytes](double* values) {
    munmap(values, std::max<size_t>(bytes, 1));
  });
}

// Hashes a row by the names and the values of its features, so that neither how the table was
// saved, nor the other rows, nor what is inferred from them plays a part.
class RowHasher {
 public:
  RowHasher(const TablePlan& plan, char mark) : mark_(mark) {
    for (const TableColumn& column : plan.features) {
      // Row numbers are left out, so that a row keeps its hash after others have been put before
      // it.
      if (column.row_number || NamesRowNumber(column.name) != RowNumberName::kNo) continue;
      columns_.emplace_back(column.index, Crc32(column.name));
    }
  }

  uint32_t operator()(const std::vector<std::string>& row) const {
    uint64_t sum = 0;
    for (const auto& [i, name] : columns_) {
      if (IsMissing(row[i]) || IsPlaceholder(row[i])) continue;
      std::string bare(Trimmed(row[i]));
      TakeUnit(bare);
      const std::optional<double> number = ParseNumber(bare, mark_);
      const uint64_t value =
          number ? std::bit_cast<uint64_t>(*number + 0.0) : Crc32(Literal(row[i]));
      sum += Random(Random(value).Next() ^ name).Next();
    }
    return sum >> 32;
  }

 private:
  char mark_;
  // The index of each hashed column, and a hash of its name.
  std::vector<std::pair<size_t, uint32_t>> columns_;
};

// Turns one file's rows into numbers.
class RowReader {
 public:
  RowReader(TablePlan& plan, bool training, char mark, ClassBook* classes)
      : plan_(plan), training_(training), mark_(mark), classes_(classes) {}

  // Adds a row's cells and label. One that lacks its label is counted, and passed over.
  absl::Status Add(const std::vector<std::string>& row, std::vector<double>& cells,
                   StoredTable& table) {
    ASSIGN_OR_RETURN(const double label, plan_.has_label ? LabelOf(plan_.label.CellOf(row)) : 0);
    if (std::isnan(label)) {
      ++table.unlabelled;
      return absl::OkStatus();
    }
    if (table.samples.size() == kMaxRows)
      return absl::InvalidArgumentError("there are too many rows. Split the table among sites.");
    for (TableColumn& column : plan_.features) {
      const std::string_view cell = column.CellOf(row);
      ASSIGN_OR_RETURN(cells.emplace_back(), column.kind == Kind::kNumbers ? NumberOf(cell, column)
                                             : column.kind == Kind::kCategories
                                                 ? CategoryOf(cell, column)
                                                 : NAN);
    }
    const bool real = plan_.has_label && plan_.label.kind == Kind::kNumbers;
    table.samples.labels.push_back(real ? 0 : static_cast<int32_t>(label));
    if (real) table.samples.targets.push_back(label);
    return absl::OkStatus();
  }

 private:
  using Kind = TableColumn::Kind;

  absl::StatusOr<double> LabelOf(std::string_view cell) const {
    if (plan_.label.kind == Kind::kNumbers) return NumberOf(cell, plan_.label);
    ASSIGN_OR_RETURN(const std::optional<int32_t> number, classes_->Add(cell));
    return number ? *number : NAN;
  }

  absl::StatusOr<double> NumberOf(std::string_view cell, const TableColumn& column) const {
    std::string bare(Trimmed(cell));
    const std::string_view unit = TakeUnit(bare);
    const std::optional<double> number = ParseNumber(bare, mark_);
    if (number && !UnitsFit(unit, column.unit)) {
      return CellError(column, cell,
                       absl::StrCat("is written otherwise than the column's numbers, which have ",
                                    column.unit.empty() ? "no sign" : Quoted(column.unit),
                                    ". Write them alike."));
    }
    if (number && std::abs(*number) <= kLargestNumber) return *number;
    if (IsMissing(cell) || IsPlaceholder(cell)) return NAN;
    const bool feature = plan_.has_label && &column != &plan_.label;
    return CellError(
        column, cell,
        absl::StrCat("is not a number with a decimal ", mark_ == ',' ? "comma" : "point", ". ",
                     feature ? AskAboutWord(column, Trimmed(cell)) : "Correct it."));
  }

  absl::StatusOr<double> CategoryOf(std::string_view cell, TableColumn& column) const {
    const std::string word = plan_.format0 ? Format0Key(cell) : Literal(cell);
    std::optional<int32_t> number = column.vocabulary.Find(word);
    // What was declared is taken literally, even if it is spelt "NA".
    const bool literal = column.declared && !column.closed && training_ && !word.empty();
    if (!number && (plan_.format0 ? IsFormat0Missing(word) : IsMissing(word) && !literal))
      return NAN;
    if (!number && column.closed)
      return CellError(column, cell,
                       "is not in its data.csv.categories. Correct it, or add it there.");
    // Within the training file, each spelling is a category of its own. Only another file may write
    // a whole number in another way.
    if (!number || (training_ && !column.closed)) number = column.vocabulary.Add(word);
    column.rows.resize(column.vocabulary.size());
    ++column.rows[*number];
    if (column.vocabulary.size() <= kMaxClasses) return *number;
    return CellError(column, cell,
                     absl::StrCat("is one more than the limit of ", kMaxClasses,
                                  " categories. Leave the column out."));
  }

  TablePlan& plan_;
  bool training_;
  char mark_;
  ClassBook* classes_;
};

// A spreadsheet's row of totals would spoil every mean. Where the label is a class, that row is
// noticed as a class of its own.
absl::Status CheckNoTotal(std::span<const double> labels) {
  constexpr size_t kFewestSummed = 5;
  if (labels.size() <= kFewestSummed) return absl::OkStatus();
  const std::span<const double> others = labels.first(labels.size() - 1);
  const double sum = std::accumulate(others.begin(), others.end(), 0.0);
  const auto is_small = [&](double label) { return 2 * std::abs(label) < std::abs(sum); };
  if (std::abs(labels.back() - sum) > 1e-3 * std::abs(sum) ||
      !std::ranges::all_of(others, is_small))
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      "the label of its last row is the sum of the others. If that is a total remove it, and "
      "otherwise put another row last.");
}

absl::Status CheckLetterCases(const TablePlan& plan) {
  for (const TableColumn& column : plan.features) {
    if (column.declared || column.identifier) continue;
    const auto alike = FindLookalikes(column.vocabulary.words(), CaseFolded);
    if (!alike) continue;
    if (DataIsWithheld())
      return CellError(
          column, alike->second,
          "is also written in another letter case. Use data.csv.replace or data.csv.categories.");
    return absl::InvalidArgumentError(
        AskAboutCase(column.name, column.vocabulary.words(), column.replace));
  }
  return absl::OkStatus();
}

absl::StatusOr<StoredTable> Store(const Path& path, bool training, const DataContext& context,
                                  TablePlan& plan, ClassBook* classes) {
  ASSIGN_OR_RETURN(const char mark, SurveyTable(path, training, context, plan));
  ASSIGN_OR_RETURN(CsvReader table, OpenTable(path, plan));
  ASSIGN_OR_RETURN(File spool, CreateSpool(context.cache_dir));
  RowReader reader(plan, training, mark, classes);
  const RowHasher hash(plan, mark);
  const bool holds_out = training && !plan.settings.has_test_path() && !plan.format0;
  std::vector<uint32_t> digests;
  StoredTable stored;
  stored.titles = table.titles();
  size_t bytes = 0;
  uint32_t unread = 0;
  std::vector<double> buffer;
  std::vector<std::string> row;
  for (bool more = true; more; context.tick()) {
    ASSIGN_OR_RETURN(more, table.Next(row));
    // Empty rows are kept among new samples, because each prediction must keep its row's number.
    for (size_t i = 0; more && !plan.has_label && i < table.empty_rows(); ++i)
      RETURN_IF_ERROR(reader.Add(std::vector<std::string>(row.size()), buffer, stored));
    const size_t whole = buffer.size();
    if (const absl::Status added = more ? reader.Add(row, buffer, stored) : absl::OkStatus();
        !added.ok()) {
      if (unread++ == context.spared_rows) return LineError(table.line(), added.message());
      buffer.resize(whole);
    }
    if (holds_out && digests.size() < stored.samples.size()) digests.push_back(hash(row));
    if (buffer.empty() || (more && buffer.size() < kBufferedCells)) continue;
    const std::string_view piece(reinterpret_cast<const char*>(buffer.data()),
                                 buffer.size() * sizeof(double));
    RETURN_IF_ERROR(spool.WriteAt(std::exchange(bytes, bytes + piece.size()), piece));
    stored.crc = Crc32(piece, stored.crc);
    buffer.clear();
  }
  if (stored.samples.size() == 0)
    return absl::InvalidArgumentError(plan.has_label ? "it has no row with a label."
                                                     : "it has no rows below its header.");
  // The inputs of a prediction are compared with the model's categories instead.
  if (plan.has_label) RETURN_IF_ERROR(CheckLetterCases(plan));
  if (!plan.format0) RETURN_IF_ERROR(CheckNoTotal(stored.samples.targets));
  ASSIGN_OR_RETURN(auto values, Map(spool, bytes));
  stored.cells = std::make_shared<Cells>(plan.features, std::move(values), std::move(digests));
  stored.samples.rows = FirstIndices(stored.samples.size());
  return stored;
}

}  // namespace

absl::StatusOr<StoredTable> StoreTable(const Path& path, bool training, const DataContext& context,
                                       TablePlan& plan, ClassBook* classes) {
  absl::StatusOr<StoredTable> stored = Store(path, training, context, plan, classes);
  if (!stored.ok()) return Prefixed(path.string(), stored.status());
  return stored;
}

}  // namespace regatta
