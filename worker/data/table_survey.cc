#include "worker/data/table_survey.h"

#include <algorithm>
#include <iostream>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/data/cells.h"
#include "worker/text/withheld.h"

namespace regatta {
namespace {

using Kind = TableColumn::Kind;

constexpr size_t kMaxColumns = 100000;
constexpr size_t kMaxWordBytes = 256;

// The first cell of some sort.
struct Example {
  uint64_t line = 0;
  std::string text;
  bool has_comma = false;

  void Note(uint64_t at, std::string_view cell) {
    if (line == 0)
      *this = {at, FromData(Quoted(Trimmed(cell))), cell.find(',') != std::string_view::npos};
  }
  void Note(const Example& other) {
    if (other.line > 0 && (line == 0 || other.line < line)) *this = other;
  }
};

struct Tally {
  uint64_t numbers = 0;
  uint64_t texts = 0;
  // Up to one more than the limit.
  std::set<std::string> words;
  bool long_text = false;
  // Numbers that need a decimal point, that need a comma, and that differ with the two.
  Example point;
  Example comma;
  Example either;

  void Add(uint64_t line, std::string_view cell) {
    if (IsMissing(cell)) return;
    const std::optional<double> with_point = ParseNumber(cell, '.');
    const std::optional<double> with_comma = ParseNumber(cell, ',');
    ++(with_point || with_comma ? numbers : texts);
    long_text |= cell.size() > kMaxWordBytes;
    if (words.size() <= kMaxCategories && !long_text) words.insert(CategoryKey(cell));
    if (with_point != with_comma)
      (!with_comma ? point : !with_point ? comma : either).Note(line, cell);
  }

  // A few words among numbers are taken for mistakes, which storing the column then reports.
  Kind Decide() const {
    const uint64_t cells = numbers + texts;
    if (cells == 0) return Kind::kUnknown;
    if (numbers > texts) return Kind::kNumbers;
    const bool varied =
        words.size() == cells ? cells >= 5 : words.size() > std::max<uint64_t>(10, cells / 2);
    return varied || long_text || words.size() > kMaxCategories ? Kind::kIdentifiers
                                                                : Kind::kCategories;
  }
};

absl::StatusOr<char> ChooseDecimalMark(const Tally& all, const std::string& declared,
                                       char delimiter) {
  if (declared != "auto") return declared == "comma" ? ',' : '.';
  if (all.point.line > 0 && all.comma.line > 0) {
    return LineError(all.comma.line, absl::StrCat(all.comma.text, " has a decimal comma, but ",
                                                  all.point.text, " on line ", all.point.line,
                                                  " has a point. Use one of the two throughout."));
  }
  if (all.comma.line > 0) return ',';
  // Those who write a decimal comma separate cells by semicolons.
  const bool doubtful = all.either.has_comma || (all.either.line > 0 && delimiter == ';');
  if (all.point.line > 0 || !doubtful) return '.';
  return LineError(
      all.either.line,
      all.either.text +
          R"( may have thousands or decimals. Set data.csv.decimal to "point" or "comma".)");
}

absl::StatusOr<size_t> FindColumn(const CsvReader& table,
                                  const std::multimap<std::string, size_t>& places,
                                  const std::string& name) {
  const auto [first, last] = places.equal_range(name);
  if (first == last)
    return absl::InvalidArgumentError(
        absl::StrCat("it has no column ", Quoted(name), ". Its header has ", table.Choices(), "."));
  if (std::next(first) != last)
    return absl::InvalidArgumentError("several columns are called " + Quoted(name) +
                                      ". Rename all but one.");
  return first->second;
}

std::multimap<std::string, size_t> PlacesOf(const CsvReader& table) {
  std::multimap<std::string, size_t> places;
  for (const std::string& name : table.names()) places.emplace(Folded(name), places.size());
  return places;
}

template <typename Words>
Vocabulary Declared(const Words& words) {
  Vocabulary vocabulary;
  for (const std::string& word : words) vocabulary.NumberOf(word);
  vocabulary.closed = !words.empty();
  return vocabulary;
}

std::vector<std::string> WordsOf(const google::protobuf::ListValue& list) {
  std::vector<std::string> words;
  for (const google::protobuf::Value& value : list.values()) {
    words.push_back(value.has_string_value() ? value.string_value()
                                             : absl::StrFormat("%.15g", value.number_value()));
  }
  return words;
}

}  // namespace

std::optional<int32_t> Vocabulary::NumberOf(std::string_view cell) {
  std::string key = CategoryKey(cell);
  if (const auto found = numbers.find(key); found != numbers.end()) return found->second;
  if (closed) return std::nullopt;
  rows.push_back(0);
  v1::ClassName& word = words.emplace_back();
  word.set_key(key);
  word.set_spelling(Trimmed(cell));
  return numbers[std::move(key)] = static_cast<int32_t>(words.size()) - 1;
}

absl::StatusOr<CsvReader> OpenTable(const Path& path, const TablePlan& plan) {
  ASSIGN_OR_RETURN(TextFile file, TextFile::Open(path));
  const std::string& sign = plan.label ? plan.label->name : plan.features.at(0).name;
  ASSIGN_OR_RETURN(CsvReader table, CsvReader::Open(std::move(file), /*has_header=*/true, {sign}));
  if (table.width() <= kMaxColumns) return table;
  return absl::InvalidArgumentError(
      absl::StrCat("it has more than the limit of ", kMaxColumns, " columns."));
}

absl::StatusOr<TablePlan> PlanTable(const Path& path, const v1::Data::Csv& settings) {
  TablePlan plan;
  plan.label = {Folded(settings.label()),
                settings.label_kind() == "number" ? Kind::kNumbers : Kind::kCategories,
                Declared(settings.classes())};
  ASSIGN_OR_RETURN(const CsvReader table, OpenTable(path, plan));
  const std::multimap<std::string, size_t> places = PlacesOf(table);
  RETURN_IF_ERROR(FindColumn(table, places, plan.label->name).status());
  std::map<std::string, TableColumn> chosen;
  for (const std::string& name : settings.features()) chosen[Folded(name)] = {};
  if (chosen.contains(plan.label->name))
    return absl::InvalidArgumentError("the label is among data.csv.features. Remove it there.");
  if (chosen.empty()) {
    for (const auto& [name, index] : places) chosen[name] = {};
    // pandas and R write each row's number under an empty name.
    for (const std::string& name : {plan.label->name, std::string(), std::string("unnamed: 0")})
      chosen.erase(name);
    for (const std::string& name : settings.ignore()) {
      if (chosen.erase(Folded(name)) == 0)
        std::cerr << "data.csv.ignore: " << path.filename().string() << " has no feature "
                  << Quoted(name) << '\n';
    }
  }
  for (const auto& [name, list] : settings.categories()) {
    const auto column = chosen.find(Folded(name));
    if (column == chosen.end())
      return absl::InvalidArgumentError(absl::StrCat("data.csv.categories: ", Quoted(name),
                                                     " is not a feature. Its header has ",
                                                     table.Choices(), "."));
    column->second = {"", Kind::kCategories, Declared(WordsOf(list))};
  }
  for (auto& [name, column] : chosen) plan.features.emplace_back(std::move(column)).name = name;
  return plan;
}

absl::Status SurveyTable(const Path& path, const v1::Data::Csv& settings, bool decide,
                         const DataContext& context, TablePlan& plan) {
  ASSIGN_OR_RETURN(CsvReader table, OpenTable(path, plan));
  const std::multimap<std::string, size_t> places = PlacesOf(table);
  std::vector<TableColumn*> columns;
  columns.reserve(plan.features.size() + 1);
  for (TableColumn& column : plan.features) columns.push_back(&column);
  if (plan.label) columns.push_back(&*plan.label);
  for (TableColumn* column : columns) {
    ASSIGN_OR_RETURN(column->index, FindColumn(table, places, column->name));
  }
  plan.width = table.width();
  std::vector<Tally> tallies(columns.size());
  for (std::vector<std::string> row;; context.tick()) {
    ASSIGN_OR_RETURN(const bool found, table.Next(row));
    if (!found) break;
    for (size_t i = 0; i < columns.size(); ++i)
      tallies[i].Add(table.line(), row[columns[i]->index]);
  }
  Tally all;
  for (size_t i = 0; i < columns.size(); ++i) {
    if (decide && columns[i]->kind == Kind::kUnknown) columns[i]->kind = tallies[i].Decide();
    if (columns[i]->kind != Kind::kNumbers) continue;
    for (const auto sort : {&Tally::point, &Tally::comma, &Tally::either})
      (all.*sort).Note(tallies[i].*sort);
  }
  ASSIGN_OR_RETURN(plan.decimal_mark,
                   ChooseDecimalMark(all, settings.decimal(), table.delimiter()));
  return absl::OkStatus();
}

absl::Status CheckHasHeader(const Path& path, const v1::Data::Csv& settings, const TablePlan& plan,
                            const DataContext& context) {
  if (!settings.features().empty() || !plan.label) return absl::OkStatus();
  const std::string& label = plan.label->name;
  ASSIGN_OR_RETURN(CsvReader table, OpenTable(path, plan));
  ASSIGN_OR_RETURN(const size_t index, FindColumn(table, PlacesOf(table), label));
  // pandas names columns by their numbers, which give nothing away.
  bool numbered = true;
  for (int place = 0; const std::string& name : table.names()) {
    int number = 0;
    numbered &= name.empty() ||
                (absl::SimpleAtoi(name, &number) && number >= 0 && std::abs(number - place) <= 1);
    ++place;
  }
  if (numbered) return absl::OkStatus();
  bool is_a_cell = ParseNumber(label, '.') || ParseNumber(label, ',');
  for (std::vector<std::string> row; !is_a_cell; context.tick()) {
    ASSIGN_OR_RETURN(const bool found, table.Next(row));
    if (!found) return absl::OkStatus();
    is_a_cell = Folded(row[index]) == label;
  }
  return absl::InvalidArgumentError(
      "its first line looks like a row, and would leave the site as the columns' names. Give the "
      "file one header, or list the columns in data.csv.features.");
}

}  // namespace regatta
