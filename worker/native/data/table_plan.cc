#include "worker/native/data/table_plan.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "common/job/readings.h"
#include "worker/native/data/cells.h"
#include "worker/native/text/withheld.h"

namespace regatta {
namespace {

using Kind = TableColumn::Kind;

constexpr size_t kMaxColumns = 100000;

bool HasHeader(const v1::Data::Csv& settings) {
  return !settings.has_header() || settings.header();
}

// The column number that `text` gives, or zero if it is not a number.
size_t ColumnNumber(std::string_view text) {
  size_t number = 0;
  return absl::SimpleAtoi(text, &number) ? number : 0;
}

// A file's columns, by the names that jobs and descriptions give them.
class Header {
 public:
  explicit Header(const CsvReader& table) : table_(table) {
    for (size_t i = 0; i < table.width(); ++i) {
      std::string name = table.names().empty() ? absl::StrCat(i + 1) : Literal(table.names()[i]);
      if (name.empty()) name = absl::StrCat(kUnnamed, i);
      folded_.emplace(Folded(name), i);
      literal_.emplace(name, i);
      names_.push_back(std::move(name));
    }
  }

  // The column's name, in the same form as in v1::Column.
  std::string NameOf(size_t index) const {
    std::string folded = Folded(names_[index]);
    return folded_.count(folded) == 1 ? folded : names_[index];
  }

  std::vector<size_t> Called(const std::string& name) const {
    auto [first, last] = literal_.equal_range(Literal(name));
    if (first == last) std::tie(first, last) = folded_.equal_range(Folded(name));
    std::vector<size_t> indices;
    for (; first != last; ++first) indices.push_back(first->second);
    return indices;
  }

  // The columns that `given` means, as a name or else as a number.
  std::vector<size_t> Meant(const std::string& given) const {
    const std::vector<size_t> called = Called(given);
    const size_t number = ColumnNumber(given);
    return called.empty() && number >= 1 && number <= names_.size() ? std::vector{number - 1}
                                                                    : called;
  }

  absl::StatusOr<size_t> One(const std::vector<size_t>& indices, std::string shown) const {
    if (indices.size() == 1) return indices[0];
    if (!indices.empty())
      return absl::InvalidArgumentError("several columns are called " + FromData(std::move(shown)) +
                                        ". Rename all but one.");
    return absl::InvalidArgumentError(absl::StrCat(
        "it has no column ", shown, ". Its ",
        table_.names().empty() ? "columns are " : "header has ", table_.Choices(), "."));
  }

  absl::StatusOr<std::string> Resolve(const std::string& given) const {
    ASSIGN_OR_RETURN(const size_t index, One(Meant(given), Quoted(given)));
    return NameOf(index);
  }

 private:
  const CsvReader& table_;
  std::vector<std::string> names_;
  std::multimap<std::string, size_t> literal_;
  std::multimap<std::string, size_t> folded_;
};

absl::StatusOr<CsvReader> OpenReader(const Path& path, const TablePlan& plan) {
  ASSIGN_OR_RETURN(TextFile file, TextFile::Open(path));
  // `sign` is a column's name, which tells the header from a title above it. A number is of no use
  // for that, as it could be a cell of any row.
  const std::string& sign =
      plan.has_label || plan.features.empty() ? plan.settings.label() : plan.features[0].name;
  ASSIGN_OR_RETURN(
      CsvReader table,
      CsvReader::Open(std::move(file), HasHeader(plan.settings),
                      ParseNumber(sign, '.') ? std::vector<std::string>() : std::vector{sign}));
  if (table.width() <= kMaxColumns) return table;
  return absl::InvalidArgumentError(
      absl::StrCat("it has more than the limit of ", kMaxColumns, " columns."));
}

void Declare(const google::protobuf::ListValue& list, bool format0, TableColumn& column) {
  column.kind = Kind::kCategories;
  column.declared = true;
  column.closed = !list.values().empty();
  for (const google::protobuf::Value& value : list.values()) {
    const std::string word = value.has_string_value()
                                 ? value.string_value()
                                 : absl::StrFormat("%.15g", value.number_value());
    column.vocabulary.Add(format0 ? Format0Key(word) : Literal(word));
  }
}

void AddReplacements(const google::protobuf::Struct& texts, TableColumn& column) {
  for (const auto& [cell, text] : texts.fields())
    column.replace[Literal(cell)] = text.string_value();
}

using Chosen = std::map<std::string, TableColumn>;

absl::StatusOr<Chosen> ChooseFeatures(const Header& header, size_t width, TablePlan& plan) {
  Chosen chosen;
  plan.names_all = plan.names_label && !plan.settings.features().empty();
  for (const std::string& given : plan.settings.features()) {
    ASSIGN_OR_RETURN(const std::string name, header.Resolve(given));
    plan.names_all &= !header.Called(given).empty();
    if (name == plan.label.name)
      return absl::InvalidArgumentError("the label is among data.csv.features. Remove it there.");
    chosen[name].chosen = true;
  }
  if (!chosen.empty()) return chosen;
  for (size_t i = 0; i < width; ++i) chosen[header.NameOf(i)] = {};
  chosen.erase(plan.label.name);
  for (const std::string& given : plan.settings.ignore()) {
    const std::vector<size_t> indices = header.Meant(given);
    if (indices.empty()) plan.unmatched.push_back("data.csv.ignore: " + Quoted(given));
    for (const size_t index : indices) {
      if (header.NameOf(index) == plan.label.name && !plan.format0)
        return absl::InvalidArgumentError("the label is in data.csv.ignore. Remove it there.");
      chosen.erase(header.NameOf(index));
    }
  }
  return chosen;
}

// A job of format 0 goes on with the columns that it began with, and with the kinds that they had.
void FollowFormat0(const v1::Table& table, Chosen& chosen) {
  std::erase_if(chosen, [](const auto& entry) {
    return entry.first.starts_with(kUnnamed) && !entry.second.chosen;
  });
  for (auto& [name, column] : chosen) {
    if (!column.declared) column.kind = Kind::kSkipped;
  }
  for (const v1::Column& column : table.columns()) {
    if (chosen.contains(column.name()))
      chosen[column.name()].kind = column.categories().empty() ? Kind::kNumbers : Kind::kCategories;
  }
}

}  // namespace

std::string_view TableColumn::CellOf(const std::vector<std::string>& row) {
  const auto found = replace.empty() ? replace.end() : replace.find(Literal(row[index]));
  if (found == replace.end()) return row[index];
  replaced.insert(found->first);
  return found->second;
}

absl::StatusOr<TablePlan> PlanTable(const Path& path, const v1::Data::Csv& settings,
                                    const DataContext& context) {
  TablePlan plan{settings, context.format0 != nullptr};
  ASSIGN_OR_RETURN(const CsvReader table, OpenReader(path, plan));
  const Header header(table);
  plan.width = HasHeader(settings) ? 0 : table.width();
  ASSIGN_OR_RETURN(const std::string label, header.Resolve(settings.label()));
  plan.has_label = true;
  plan.label = {label, settings.label_kind() == "number" ? Kind::kNumbers : Kind::kCategories};
  plan.names_label = !header.Called(settings.label()).empty();
  ASSIGN_OR_RETURN(Chosen chosen, ChooseFeatures(header, table.width(), plan));
  for (const auto& [given, list] : settings.categories()) {
    const auto column = chosen.find(header.Resolve(given).value_or(""));
    if (column == chosen.end())
      return absl::InvalidArgumentError(absl::StrCat("data.csv.categories: ", Quoted(given),
                                                     " is not a feature. Its header has ",
                                                     table.Choices(), "."));
    Declare(list, plan.format0, column->second);
  }
  for (const auto& [given, texts] : settings.replace()) {
    const std::string name = header.Resolve(given).value_or("");
    if (name == label) {
      AddReplacements(texts, plan.label);
    } else if (chosen.contains(name)) {
      AddReplacements(texts, chosen[name]);
    } else {
      plan.unmatched.push_back("data.csv.replace: " + Quoted(given));
    }
  }
  std::ranges::sort(plan.unmatched);
  if (plan.format0) FollowFormat0(context.format0->table(), chosen);
  for (auto& [name, column] : chosen) plan.features.emplace_back(std::move(column)).name = name;
  return plan;
}

TablePlan PlanInputs(const v1::Data::Csv& settings, const v1::DataSummary& trained) {
  TablePlan plan{settings, trained.format() != kDataFormat};
  plan.width = trained.table().width();
  plan.decimal_comma = trained.table().decimal_comma();
  for (const v1::Column& column : trained.table().columns()) {
    TableColumn& own = plan.features.emplace_back(
        column.name(), column.categories().empty() ? Kind::kNumbers : Kind::kCategories);
    own.unit = column.unit();
    own.vocabulary = Vocabulary(column.categories());
    own.declared = column.declared();
    for (const v1::Replacement& one : column.replace()) own.replace[one.cell()] = one.text();
  }
  std::ranges::sort(plan.features, {}, &TableColumn::name);
  return plan;
}

absl::StatusOr<CsvReader> OpenTable(const Path& path, TablePlan& plan) {
  ASSIGN_OR_RETURN(CsvReader table, OpenReader(path, plan));
  // New samples may lack their label, which moves the columns after it.
  const bool lacks_label = !plan.has_label && table.width() + 1 == plan.width;
  if (plan.width > 0 && table.width() != plan.width && !lacks_label) {
    return absl::InvalidArgumentError(absl::StrCat(
        "it has ", Counted(table.width(), "column"), ", but the training file has ", plan.width,
        ". Without a header they must be the same, and the first line must be a row."));
  }
  const Header header(table);
  for (TableColumn& column : plan.features) {
    const size_t number = ColumnNumber(column.name);
    const bool moved = lacks_label && number > ColumnNumber(plan.settings.label());
    ASSIGN_OR_RETURN(column.index,
                     header.One(header.Called(moved ? absl::StrCat(number - 1) : column.name),
                                Quoted(column.name)));
  }
  if (plan.has_label) {
    ASSIGN_OR_RETURN(plan.label.index,
                     header.One(header.Called(plan.label.name), Quoted(plan.label.name)));
  }
  return table;
}

}  // namespace regatta
