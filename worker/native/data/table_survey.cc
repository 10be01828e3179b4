#include "worker/native/data/table_survey.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "common/job/readings.h"
#include "worker/native/data/cells.h"
#include "worker/native/text/withheld.h"

namespace regatta {
namespace {

constexpr size_t kMaxWordBytes = 256;
// A column with more different numbers than this holds measurements, whatever else is in it.
constexpr size_t kFewValues = 10;
// The words of a column that looks like identifiers are kept up to this many, in case larger sites
// find them to be categories.
constexpr size_t kFewIdentifiers = 1000;

// The first cell of some sort, kept for an error message.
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

// "kg" for "12 kg". Empty unless a number is followed by letters.
std::string_view SuffixOf(std::string_view word) {
  const size_t end = word.find_first_not_of("0123456789.,+- ");
  const bool measured = end != word.npos && absl::ascii_isdigit(word[word[0] == '-' ? 1 : 0]) &&
                        std::ranges::none_of(word.substr(end), absl::ascii_isdigit);
  return measured ? word.substr(end) : "";
}

// What one column holds.
struct Tally {
  uint64_t rows = 0;
  uint64_t numbers = 0;
  uint64_t texts = 0;
  uint64_t placeholders = 0;
  // The distinct numbers, and the hashes of the distinct words. Each set stops at one more than its
  // limit.
  std::set<double> values;
  std::unordered_set<size_t> words;
  bool long_text = false;
  std::string unit;
  // The text that follows the number in every word of the column, such as "kg", if there is any.
  std::string suffix;
  // Whether each row's number so far has been one more than the row before.
  bool counts_up = true;
  double last = 0;
  // All the numbers of the column, if it is named like a row number.
  std::optional<std::vector<double>> ids;
  // Examples of a number that needs a decimal point, of one that needs a comma, and of one whose
  // value depends on the mark.
  Example point;
  Example comma;
  Example either;

  void Add(uint64_t line, std::string_view cell) {
    ++rows;
    if (IsMissing(cell)) return;
    std::string bare(Trimmed(cell));
    const std::string_view sign = TakeUnit(bare);
    const std::optional<double> with_point = ParseNumber(bare, '.');
    const std::optional<double> with_comma = ParseNumber(bare, ',');
    if (!with_point && !with_comma) return AddWord(Trimmed(cell));
    const double value = with_point.value_or(with_comma.value_or(0));
    counts_up &= sign.empty() && (numbers == 0 || value == last + 1);
    ++numbers;
    last = value;
    if (ids) ids->push_back(value);
    if (unit.empty()) unit = sign;
    if (values.size() <= kFewValues) values.insert(value);
    if (with_point != with_comma)
      (!with_comma ? point : !with_point ? comma : either).Note(line, cell);
  }

  void AddWord(std::string_view word) {
    if (IsPlaceholder(word)) {
      ++placeholders;
      return;
    }
    if (texts++ == 0) suffix = SuffixOf(word);
    if (!suffix.empty() && suffix != SuffixOf(word)) suffix.clear();
    long_text |= word.size() > kMaxWordBytes;
    if (words.size() <= kMaxClasses) words.insert(std::hash<std::string_view>()(word));
  }

  // Whether the column's text mostly differs from row to row. Where numbers are common, words are
  // taken for mistakes.
  bool IsVaried() const {
    const bool varied = words.size() == texts
                            ? texts >= 5
                            : words.size() > std::max<uint64_t>(kFewValues, texts / 2);
    return (varied || long_text || words.size() > kMaxClasses) && texts >= 4 * numbers;
  }
};

// Whether `ids` look like row numbers that have since been shuffled or thinned out.
bool WereCounted(std::vector<double> ids) {
  constexpr double kSparsest = 5;
  std::ranges::sort(ids);
  return ids.size() > kFewValues && std::ranges::adjacent_find(ids) == ids.end() &&
         std::ranges::all_of(ids, [](double id) { return id == std::floor(id); }) &&
         ids.back() - ids.front() < kSparsest * static_cast<double>(ids.size());
}

absl::Status DecideOnNumbers(const Tally& tally, const CsvReader& table, TableColumn& column) {
  column.kind = TableColumn::Kind::kNumbers;
  if (column.chosen) return absl::OkStatus();
  const bool counts = tally.counts_up && tally.numbers == tally.rows && tally.rows > 1 &&
                      tally.last == std::floor(tally.last);
  const RowNumberName name =
      NamesRowNumber(table.names().empty() ? "" : table.names()[column.index]);
  column.row_number = counts && name == RowNumberName::kYes;
  const bool doubtful = counts ? name == RowNumberName::kDoubtful
                               : IsUnnamed(column.name) || (tally.ids && WereCounted(*tally.ids));
  if (!doubtful) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "column ", column.index + 1,
      IsUnnamed(column.name) ? ", which has no name," : ", " + Quoted(column.name) + ",",
      " may number the rows, and would then give away their order. ",
      OfferReadings("data.csv", {{"if it is an index", "ignore", Json::array({column.name})},
                                 {"with the others if it is a feature", "features",
                                  Json::array({column.name})}})));
}

absl::Status Decide(const Tally& tally, const CsvReader& table, TableColumn& column) {
  using Kind = TableColumn::Kind;
  if (!tally.suffix.empty() && tally.words.size() > kFewValues) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the column ", Quoted(column.name), " has numbers followed by ",
        FromData(Quoted(tally.suffix)), ". If they are measurements, take that off. ",
        OfferReadings("data.csv",
                      {{"if they are categories", "categories", {{column.name, Json::array()}}},
                       {"to leave it out", "ignore", Json::array({column.name})}})));
  }
  if (tally.IsVaried()) {
    column.identifier = !column.chosen;
    const bool kept = column.chosen || (!tally.long_text && tally.rows <= kFewIdentifiers);
    column.kind = kept ? Kind::kCategories : Kind::kSkipped;
  } else if (tally.numbers > tally.texts || tally.values.size() > kFewValues) {
    // Any word in the column is reported later, when the column is stored.
    return DecideOnNumbers(tally, table, column);
  } else if (tally.texts + tally.placeholders > 0) {
    column.kind = Kind::kCategories;
  }
  return absl::OkStatus();
}

absl::StatusOr<char> ChooseDecimalMark(const Tally& all, char delimiter, TablePlan& plan) {
  const std::string& declared = plan.settings.decimal();
  if (declared != "auto") return declared == "comma" ? ',' : '.';
  if (all.point.line > 0 && all.comma.line > 0) {
    return LineError(all.comma.line, absl::StrCat(all.comma.text, " has a decimal comma, but ",
                                                  all.point.text, " on line ", all.point.line,
                                                  " has a point. Use one of the two throughout."));
  }
  plan.decimal_comma |= all.comma.line > 0 && !plan.format0;
  if (all.comma.line > 0) return ',';
  // Those who write a decimal comma separate cells by semicolons.
  const bool doubtful =
      all.either.has_comma || (all.either.line > 0 && (delimiter == ';' || plan.decimal_comma));
  plan.doubtful_points |= all.point.line == 0 && all.either.line > 0 && !plan.format0;
  if (all.point.line > 0 || !doubtful) return '.';
  return LineError(
      all.either.line,
      all.either.text +
          R"( may have thousands or decimals. Set data.csv.decimal to "point" or "comma".)");
}

// pandas names columns by their numbers, which give nothing away.
bool IsNumbered(const std::vector<std::string>& names) {
  std::optional<int> next;
  for (const std::string& name : names) {
    if (name.empty()) continue;
    int number = 0;
    if (!absl::SimpleAtoi(name, &number) || (next ? number != *next : number != 0 && number != 1))
      return false;
    next = number + 1;
  }
  return true;
}

// Checks that the first line is a header. A line that is taken for a header is not trained on, and
// leaves a site as the columns' names. `columns` end with the label.
absl::Status CheckHeader(const CsvReader& table, const TablePlan& plan,
                         const std::vector<TableColumn*>& columns,
                         const std::vector<Tally>& tallies, bool label_is_a_cell,
                         const DataContext& context) {
  if (table.names().empty() || plan.names_all || IsNumbered(table.names())) return absl::OkStatus();
  const auto is_number = [](std::string_view text) {
    return ParseNumber(text, '.') || ParseNumber(text, ',');
  };
  // Only a header has words above columns of numbers.
  bool word_above_numbers = false;
  for (size_t i = 0; i < columns.size(); ++i) {
    std::string name = table.names()[columns[i]->index];
    TakeUnit(name);
    word_above_numbers |= tallies[i].numbers > 0 && tallies[i].texts == 0 && !is_number(name) &&
                          !IsMissing(name) && !IsPlaceholder(name);
  }
  const bool by_number = !plan.names_label || is_number(plan.label.name);
  if (context.min_rows > 0 &&
      (is_number(plan.label.name) || label_is_a_cell || (by_number && !word_above_numbers))) {
    return absl::InvalidArgumentError(
        R"(its first line looks like a row, and would leave the site as the columns' names. Give the )"
        R"(file one header, set data.csv.header to false, or name the columns in data.csv.features.)");
  }
  if (plan.format0 || plan.settings.has_header() || !by_number || word_above_numbers)
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      "its first line may be a row or a header. " +
      OfferReadings("data.csv", {{"if it is a row", "header", false},
                                 {"if it has the names", "header", true}}));
}

}  // namespace

absl::StatusOr<char> SurveyTable(const Path& path, bool training, const DataContext& context,
                                 TablePlan& plan) {
  ASSIGN_OR_RETURN(CsvReader table, OpenTable(path, plan));
  std::vector<TableColumn*> columns;
  columns.reserve(plan.features.size() + 1);
  for (TableColumn& column : plan.features) columns.push_back(&column);
  if (plan.has_label) columns.push_back(&plan.label);
  std::vector<Tally> tallies(columns.size());
  for (size_t i = 0; i < columns.size() && !table.names().empty(); ++i) {
    if (NamesRowNumber(table.names()[columns[i]->index]) == RowNumberName::kYes)
      tallies[i].ids.emplace();
  }
  bool label_is_a_cell = false;
  for (std::vector<std::string> row;; context.tick()) {
    ASSIGN_OR_RETURN(const bool found, table.Next(row));
    if (!found) break;
    for (size_t i = 0; i < columns.size(); ++i)
      tallies[i].Add(table.line(), columns[i]->CellOf(row));
    label_is_a_cell |= context.min_rows > 0 && Folded(row[plan.label.index]) == plan.label.name;
  }
  if (training)
    RETURN_IF_ERROR(CheckHeader(table, plan, columns, tallies, label_is_a_cell, context));
  Tally all;
  for (size_t i = 0; i < columns.size(); ++i) {
    TableColumn& column = *columns[i];
    const bool undecided = column.kind == TableColumn::Kind::kUnknown;
    if (undecided) RETURN_IF_ERROR(Decide(tallies[i], table, column));
    if (column.kind != TableColumn::Kind::kNumbers) continue;
    column.words = tallies[i].texts;
    if (training || undecided) column.unit = tallies[i].unit;
    for (const auto sort : {&Tally::point, &Tally::comma, &Tally::either})
      (all.*sort).Note(tallies[i].*sort);
  }
  return ChooseDecimalMark(all, table.delimiter(), plan);
}

std::string AskAboutWord(const TableColumn& column, std::string_view word) {
  const std::string count = DataIsWithheld() || column.words <= 1
                                ? "Correct it if it is a slip. "
                                : absl::StrCat("The column has ", column.words, " such cells. ");
  return count +
         OfferReadings(
             "data.csv",
             {{"if it means a missing value",
               "replace",
               {{column.name, {{FromData(std::string(word)), ""}}}}},
              {"if the column holds categories", "categories", {{column.name, Json::array()}}},
              {"to leave it out", "ignore", Json::array({column.name})}});
}

}  // namespace regatta
