#include "worker/data/csv_source.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "common/tensor/dtype.h"
#include "worker/data/cells.h"
#include "worker/data/partition.h"
#include "worker/data/site_floor.h"
#include "worker/data/table_survey.h"
#include "worker/text/withheld.h"

namespace regatta {
namespace {

using Kind = TableColumn::Kind;

constexpr size_t kBufferedCells = 1 << 17;
constexpr size_t kMaxRows = std::numeric_limits<int32_t>::max();
// Its square is still a double.
constexpr double kLargestNumber = 1e100;

// A number, a category's place in its column's vocabulary, or NaN for one that is missing.
struct Cells {
  std::vector<TableColumn> columns;
  std::shared_ptr<const double> values;

  std::span<const double> Row(size_t row) const {
    return {values.get() + row * columns.size(), columns.size()};
  }
};

class TableReader final : public SampleReader {
 public:
  explicit TableReader(std::shared_ptr<const Cells> cells) : cells_(std::move(cells)) {}

  std::shared_ptr<const SampleReader> Encoded(const v1::Table& table) const override {
    auto encoded = std::make_shared<TableReader>(cells_);
    for (size_t offset = 0; const v1::Column& column : table.columns()) {
      const auto own =
          std::ranges::lower_bound(cells_->columns, column.name(), {}, &TableColumn::name);
      Input input{static_cast<size_t>(own - cells_->columns.begin()),
                  offset,
                  column.mean(),
                  SpreadOf(column),
                  {}};
      if (own != cells_->columns.end() && !column.categories().empty())
        input.places = PlacesIn(column, own->vocabulary);
      if (own != cells_->columns.end()) encoded->inputs_.push_back(std::move(input));
      offset += std::max(1, column.categories_size());
    }
    return encoded;
  }

  absl::Status Read(uint32_t row, std::optional<uint64_t> /*seed*/,
                    std::span<float> out) const override {
    std::ranges::fill(out, 0);
    const std::span<const double> cells = cells_->Row(row);
    for (const Input& input : inputs_) {
      const double cell = cells[input.column];
      if (std::isnan(cell)) continue;
      if (input.places.empty()) {
        out[input.offset] = static_cast<float>((cell - input.mean) / input.spread);
      } else if (const int32_t place = input.places[static_cast<size_t>(cell)]; place >= 0) {
        out[input.offset + place] = 1;
      }
    }
    return absl::OkStatus();
  }

 private:
  struct Input {
    size_t column;
    size_t offset;
    double mean;
    double spread;
    // By own category: its place among the agreed ones, or -1.
    std::vector<int32_t> places;
  };

  static std::vector<int32_t> PlacesIn(const v1::Column& agreed, const Vocabulary& own) {
    std::vector<int32_t> places(own.words.size(), -1);
    for (int32_t place = 0; const std::string& category : agreed.categories()) {
      if (const auto found = own.numbers.find(category); found != own.numbers.end())
        places[found->second] = place;
      ++place;
    }
    return places;
  }

  std::shared_ptr<const Cells> cells_;
  std::vector<Input> inputs_;
};

absl::Status CellError(const TableColumn& column, std::string_view cell, std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat(FromData(Quoted(Trimmed(cell))), " in column ",
                                                 Quoted(column.name), " ", problem));
}

absl::StatusOr<double> ValueOf(std::string_view cell, char mark, bool is_label,
                               TableColumn& column) {
  if (column.kind == Kind::kNumbers && !IsMissing(cell)) {
    if (const std::optional<double> number = ParseNumber(cell, mark);
        number && std::abs(*number) <= kLargestNumber)
      return *number;
    return CellError(
        column, cell,
        absl::StrCat(
            "is not a number with a decimal ", mark == ',' ? "comma" : "point", ". Correct it",
            is_label ? "." : ", or list the column in data.csv.categories or data.csv.ignore."));
  }
  Vocabulary& vocabulary = column.vocabulary;
  // What was declared is a category, even if it is spelt "NA".
  if (column.kind != Kind::kCategories ||
      (IsMissing(cell) && !vocabulary.numbers.contains(Folded(cell))))
    return NAN;
  const std::optional<int32_t> number = vocabulary.NumberOf(cell);
  if (!number)
    return CellError(column, cell,
                     is_label ? "is not in data.csv.classes. Correct it, or add it there."
                              : "is not in its data.csv.categories. Correct it, or add it there.");
  ++vocabulary.rows[*number];
  if (vocabulary.words.size() > kMaxClasses)
    return CellError(column, cell, "is one too many different values. Check the column.");
  const std::optional<double> real = is_label && !vocabulary.closed
                                         ? ParseNumber(vocabulary.words[*number].key(), '.')
                                         : std::nullopt;
  if (real && *real != std::floor(*real))
    return CellError(
        column, cell,
        R"(is no class. To predict a number set "loss" to "mse", or else declare data.csv.classes.)");
  return *number;
}

// A file that has no name, so that nothing is left of it.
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

struct Stored {
  std::shared_ptr<const Cells> cells;
  Samples samples;
  uint32_t crc = 0;
};

// Adds a row's cells and label. One that lacks its label is passed over.
absl::Status AddRow(const std::vector<std::string>& row, TablePlan& plan,
                    std::vector<double>& cells, Samples& samples) {
  double label = 0;
  if (plan.label) {
    ASSIGN_OR_RETURN(
        label, ValueOf(row[plan.label->index], plan.decimal_mark, /*is_label=*/true, *plan.label));
    if (std::isnan(label)) return absl::OkStatus();
  }
  if (samples.size() == kMaxRows)
    return absl::InvalidArgumentError("there are too many rows. Split the table among sites.");
  for (TableColumn& column : plan.features) {
    ASSIGN_OR_RETURN(cells.emplace_back(),
                     ValueOf(row[column.index], plan.decimal_mark, /*is_label=*/false, column));
  }
  const bool real = plan.label && plan.label->kind == Kind::kNumbers;
  samples.labels.push_back(real ? 0 : static_cast<int32_t>(label));
  if (real) samples.targets.push_back(label);
  return absl::OkStatus();
}

absl::StatusOr<Stored> Store(const Path& path, const DataContext& context, TablePlan& plan) {
  ASSIGN_OR_RETURN(CsvReader table, OpenTable(path, plan));
  ASSIGN_OR_RETURN(File spool, CreateSpool(context.cache_dir));
  Stored stored;
  size_t bytes = 0;
  size_t rows = 0;
  std::vector<double> buffer;
  std::vector<std::string> row;
  for (bool more = true; more; context.tick()) {
    ASSIGN_OR_RETURN(more, table.Next(row));
    if (more) {
      // The file may have been replaced since it was surveyed.
      row.resize(std::max(row.size(), plan.width));
      if (absl::Status added = AddRow(row, plan, buffer, stored.samples); !added.ok())
        return LineError(table.line(), added.message());
      ++rows;
    }
    if (buffer.empty() || (more && buffer.size() < kBufferedCells)) continue;
    const std::string_view piece(reinterpret_cast<const char*>(buffer.data()),
                                 buffer.size() * sizeof(double));
    RETURN_IF_ERROR(spool.WriteAt(std::exchange(bytes, bytes + piece.size()), piece));
    stored.crc = Crc32(piece, stored.crc);
    buffer.clear();
  }
  if (stored.samples.size() == 0)
    return absl::InvalidArgumentError(plan.label ? "it has no row with a label."
                                                 : "it has no rows below its header.");
  if (rows > stored.samples.size())
    std::cerr << path.filename().string() << ": leaving out "
              << Counted(rows - stored.samples.size(), "row") << " without a label\n";
  ASSIGN_OR_RETURN(auto values, Map(spool, bytes));
  stored.cells = std::make_shared<Cells>(plan.features, std::move(values));
  stored.samples.reader = std::make_shared<TableReader>(stored.cells);
  stored.samples.rows = FirstIndices(stored.samples.size());
  return stored;
}

absl::StatusOr<Stored> ReadTable(const Path& path, const v1::Data::Csv& settings, bool decide,
                                 const DataContext& context, TablePlan& plan) {
  const absl::Status surveyed = SurveyTable(path, settings, decide, context, plan);
  absl::StatusOr<Stored> stored = surveyed.ok() ? Store(path, context, plan) : surveyed;
  if (!stored.ok()) return Prefixed(path.string(), stored.status());
  return stored;
}

void NoteLoneClass(const Samples& samples, const Vocabulary& classes) {
  if (classes.closed || classes.words.empty()) return;
  std::vector<size_t> rows(classes.words.size());
  for (const int32_t label : samples.labels) ++rows[label];
  const auto lone = std::ranges::find(rows, 1);
  if (lone == rows.end()) return;
  std::cerr << "warning: only one row has the class "
            << FromData(Quoted(classes.words[lone - rows.begin()].spelling()))
            << ". If it is a total or a misspelling, remove or correct it\n";
}

// Welford's method.
void AddNumber(double value, v1::Column& column) {
  if (std::isnan(value)) return;
  column.set_count(column.count() + 1);
  const auto count = static_cast<double>(column.count());
  const double gap = value - column.mean();
  column.set_mean(column.mean() + gap / count);
  column.set_variance(column.variance() +
                      (gap * (value - column.mean()) - column.variance()) / count);
}

v1::Table Describe(const Cells& cells, const Samples& train, const TableColumn& label,
                   uint32_t min_rows) {
  v1::Table table;
  for (const TableColumn& own : cells.columns) {
    v1::Column& column = *table.add_columns();
    column.set_name(own.name);
    column.set_identifier(own.kind == Kind::kIdentifiers);
    NameCategories(own, min_rows, column);
    if (!own.vocabulary.closed) std::ranges::sort(*column.mutable_categories());
    if (column.identifier()) {
      std::cerr << "leaving out the column " << Quoted(own.name)
                << ", whose text mostly differs from row to row. To use it, list it in "
                   "data.csv.categories\n";
    }
  }
  for (const uint32_t row : train.rows) {
    for (int i = 0; const double cell : cells.Row(row)) {
      if (cells.columns[i].kind == Kind::kNumbers) AddNumber(cell, *table.mutable_columns(i));
      ++i;
    }
  }
  for (const double target : train.targets) AddNumber(target, *table.mutable_target());
  if (table.has_target()) table.mutable_target()->set_name(label.name);
  return table;
}

}  // namespace

absl::StatusOr<Dataset> LoadCsv(const v1::JobSpec& spec, const DataContext& context) {
  const v1::Data::Csv& settings = spec.data().csv();
  ASSIGN_OR_RETURN(const Path path, context.ResolveFile(settings.path()));
  absl::StatusOr<TablePlan> plan = PlanTable(path, settings);
  RETURN_IF_ERROR(Prefixed(path.string(), plan.status()));
  if (context.min_rows > 0)
    RETURN_IF_ERROR(Prefixed(path.string(), CheckHasHeader(path, settings, *plan, context)));
  ASSIGN_OR_RETURN(Stored train, ReadTable(path, settings, /*decide=*/true, context, *plan));
  if (plan->label) NoteLoneClass(train.samples, plan->label->vocabulary);
  Dataset data{.train = std::move(train.samples), .test = {}, .crc = train.crc};
  if (settings.has_test_path()) {
    ASSIGN_OR_RETURN(const Path test_path, context.ResolveFile(settings.test_path()));
    // The job may have named the same file twice, so a class's rows in each are counted apart.
    std::vector<uint64_t> none;
    std::vector<uint64_t>& rows = plan->label ? plan->label->vocabulary.rows : none;
    const std::vector<uint64_t> in_train = std::exchange(rows, std::vector<uint64_t>(rows.size()));
    ASSIGN_OR_RETURN(Stored test, ReadTable(test_path, settings, /*decide=*/false, context, *plan));
    for (size_t i = 0; i < in_train.size(); ++i) rows[i] = std::max(rows[i], in_train[i]);
    data.test = std::move(test.samples);
    data.crc = JoinCrc32(data.crc, test.crc, 1);
  } else {
    HoldOut(spec, data);
  }
  const TableColumn label = plan->label.value_or(TableColumn());
  RETURN_IF_ERROR(Prefixed(path.string(), CheckClassNames(label, context.min_rows)));
  data.table = Describe(*train.cells, data.train, label, context.min_rows);
  data.targets = label.kind == Kind::kNumbers ? 1 : 0;
  data.class_names = label.vocabulary.words;
  data.classes = data.class_names.size();
  // The cells hold only the numbers of categories and classes.
  for (const TableColumn& column : plan->features) {
    for (const v1::ClassName& word : column.vocabulary.words)
      data.crc = Crc32(word.key() + "\n", data.crc);
  }
  for (const v1::ClassName& name : data.class_names) data.crc = Crc32(name.key() + "\n", data.crc);
  return data;
}

absl::StatusOr<Samples> OpenTableInputs(const Path& path, const v1::Data::Csv& settings,
                                        const v1::Table& encoding, const DataContext& context) {
  TablePlan plan;
  for (const v1::Column& column : encoding.columns())
    plan.features.push_back(
        {column.name(), column.categories().empty() ? Kind::kNumbers : Kind::kCategories});
  std::ranges::sort(plan.features, {}, &TableColumn::name);
  if (plan.features.empty())
    return absl::InvalidArgumentError("the model's encoding has no columns.");
  ASSIGN_OR_RETURN(Stored stored, ReadTable(path, settings, /*decide=*/false, context, plan));
  size_t width = 0;
  for (const v1::Column& column : encoding.columns()) {
    width += std::max(1, column.categories_size());
    for (const v1::ClassName& word :
         std::ranges::find(plan.features, column.name(), &TableColumn::name)->vocabulary.words) {
      if (std::ranges::count(column.categories(), word.key()) > 0) continue;
      std::cerr << "warning: the model has not seen " << Quoted(word.spelling()) << " in column "
                << Quoted(column.name()) << ". It and any others count as missing.\n";
      break;
    }
  }
  stored.samples.shape = {static_cast<uint32_t>(width)};
  stored.samples.reader = stored.samples.reader->Encoded(encoding);
  return std::move(stored.samples);
}

}  // namespace regatta
