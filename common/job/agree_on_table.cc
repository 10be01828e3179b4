#include "common/job/agree_on_table.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/readings.h"

namespace regatta {
namespace {

using Names = std::vector<std::string>;

std::map<std::string_view, const v1::Column*> ByName(const v1::Table& table) {
  std::map<std::string_view, const v1::Column*> columns;
  for (const v1::Column& column : table.columns()) columns[column.name()] = &column;
  return columns;
}

bool IsLeftOut(const v1::Column& column) { return column.identifier() || column.row_number(); }
bool IsEmpty(const v1::Column& column) {
  return column.count() == 0 && column.categories().empty();
}

void AddNumbers(const v1::Column& part, v1::Column& whole) {
  if (part.count() == 0) return;
  const double share = static_cast<double>(part.count()) /
                       (static_cast<double>(whole.count()) + static_cast<double>(part.count()));
  const double gap = part.mean() - whole.mean();
  whole.set_variance(std::lerp(whole.variance(), part.variance(), share) +
                     (share < 1 ? gap * gap * share * (1 - share) : 0));
  whole.set_mean(std::lerp(whole.mean(), part.mean(), share));
  whole.set_count(whole.count() + part.count());
  if (whole.unit().empty()) whole.set_unit(part.unit());
}

// Sites that declare their categories all give the same list, which keeps its order.
void AddCategories(const v1::Column& part, v1::Column& whole) {
  if (whole.categories().empty()) *whole.mutable_categories() = part.categories();
  if (part.categories().empty() || std::ranges::equal(whole.categories(), part.categories()))
    return;
  std::set<std::string> all(whole.categories().begin(), whole.categories().end());
  all.insert(part.categories().begin(), part.categories().end());
  whole.mutable_categories()->Assign(all.begin(), all.end());
}

// One column over all the sites.
struct JoinedColumn {
  v1::Column column;
  // The rows at the sites that would leave it out, and at those that would use it. A small site
  // sees too little to tell categories from identifiers, so the greater number decides.
  uint64_t against = 0;
  uint64_t in_favour = 0;
  bool numbers_rows = false;

  void Add(const v1::Column& part, uint64_t rows) {
    column.set_name(part.name());
    column.set_declared(part.declared());
    *column.mutable_replace() = part.replace();
    numbers_rows |= part.row_number();
    if (IsLeftOut(part)) against += rows + 1;
    if (!IsLeftOut(part) && !IsEmpty(part)) in_favour += rows + 1;
    // If one site has numbers and another categories, the first site decides, and CheckTable
    // reports the other.
    if (column.categories().empty()) AddNumbers(part, column);
    if (column.count() == 0) AddCategories(part, column);
  }

  // Empty if the column is an input.
  std::string_view WhyLeftOut() const {
    if (against == 0) return IsEmpty(column) ? "no value to train on" : "";
    if (against < in_favour) return "";
    return numbers_rows ? "nothing but the rows' numbers"
                        : "text that mostly differs from row to row";
  }
};

std::map<std::string, std::string> ReplacementsOf(const v1::Column& column) {
  std::map<std::string, std::string> replace;
  for (const v1::Replacement& one : column.replace()) replace[one.cell()] = one.text();
  return replace;
}

absl::Status CheckLetterCase(const v1::Column& column) {
  const std::string question =
      AskAboutCase(column.name(), Names(column.categories().begin(), column.categories().end()),
                   ReplacementsOf(column));
  return question.empty() || column.declared() ? absl::OkStatus()
                                               : absl::FailedPreconditionError(question);
}

// A later job may replace more cells than an earlier one did, but no fewer.
absl::Status CheckReplacements(const v1::Column& agreed, const v1::Column& own) {
  const std::map<std::string, std::string> had = ReplacementsOf(agreed);
  if (std::ranges::includes(ReplacementsOf(own), had)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "its column " + Quoted(agreed.name()) + " is read otherwise. " +
      OfferReadings("data.csv", {{"as before", "replace", {{agreed.name(), had}}}}));
}

absl::Status CheckColumn(const v1::Column& agreed, const v1::Column& own) {
  RETURN_IF_ERROR(CheckReplacements(agreed, own));
  const bool text = own.identifier() || !own.categories().empty();
  const bool numbers = own.count() > 0;
  if (agreed.count() > 0 ? text : numbers) {
    return absl::FailedPreconditionError(absl::StrCat(
        "its column ", Quoted(agreed.name()), " has ", text ? "text" : "numbers",
        ", but the job's has ", text ? "numbers" : "categories", ". ",
        OfferReadings("data.csv",
                      {{"if it holds categories", "categories", {{agreed.name(), Json::array()}}},
                       {"to leave it out", "ignore", Json::array({agreed.name()})}})));
  }
  if (!numbers || UnitsFit(agreed.unit(), own.unit())) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the numbers of its column ", Quoted(agreed.name()), " are written with ", Quoted(own.unit()),
      ", but the job's with ", Quoted(agreed.unit()), ". Write them alike."));
}

}  // namespace

absl::Status AgreeOnTable(const v1::JobSpec& job, const Sites& sites, v1::DataSummary& agreed) {
  std::map<std::string, JoinedColumn> all;
  v1::Table table;
  table.set_width(sites[0].second.table().width());
  for (const auto& [site, data] : sites) {
    for (const v1::Column& part : data.table().columns())
      all[part.name()].Add(part, data.train_samples());
    table.set_decimal_comma(table.decimal_comma() || data.table().decimal_comma());
    if (!data.table().has_target()) continue;
    table.mutable_target()->set_name(data.table().target().name());
    AddNumbers(data.table().target(), *table.mutable_target());
  }
  size_t width = 0;
  std::map<std::string_view, Names> left_out;
  for (auto& [name, joined] : all) {
    if (const std::string_view why = joined.WhyLeftOut(); !why.empty()) {
      left_out[why].push_back(name);
      continue;
    }
    RETURN_IF_ERROR(CheckLetterCase(joined.column));
    width += std::max(1, joined.column.categories_size());
    *table.add_columns() = std::move(joined.column);
  }
  for (const auto& [why, names] : left_out) {
    if (agreed.format() != kDataFormat) continue;
    if (!job.data().csv().features().empty())
      return absl::FailedPreconditionError(absl::StrCat("data.csv.features: ", ListSome(names),
                                                        " holds ", why, ". Remove it there."));
    table.mutable_left_out()->Add(names.begin(), names.end());
    agreed.add_notes(absl::StrCat("left out, for holding ", why, ": ",
                                  names.size() == 1 ? "the column " : "the columns ",
                                  ListSome(names)));
  }
  if (width == 0 || width > kMaxInputs) {
    std::string message = absl::StrCat("the table's columns make ", width, " inputs, not 1 to ",
                                       kMaxInputs, ". Choose them with data.csv.features.");
    for (const std::string& note : agreed.notes()) absl::StrAppend(&message, " (", note, ")");
    return absl::FailedPreconditionError(message);
  }
  *agreed.mutable_table() = std::move(table);
  agreed.clear_shape();
  agreed.add_shape(width);
  return absl::OkStatus();
}

void InheritTable(const v1::DataSummary& earlier, const Sites& sites, v1::DataSummary& agreed) {
  *agreed.mutable_table() = earlier.table();
  *agreed.mutable_shape() = earlier.shape();
  agreed.mutable_table()->set_width(sites[0].second.table().width());
  for (v1::Column& column : *agreed.mutable_table()->mutable_columns()) {
    const auto& own = sites[0].second.table().columns();
    const auto found = std::ranges::lower_bound(own, column.name(), {}, &v1::Column::name);
    if (found != own.end() && found->name() == column.name() &&
        CheckReplacements(column, *found).ok())
      *column.mutable_replace() = found->replace();
  }
  if (earlier.format() == kDataFormat) return;
  // Format 0 has its categories in lower case.
  std::map<std::pair<std::string, std::string>, std::string> spellings;
  for (const auto& [site, data] : sites) {
    for (const v1::Column& column : data.table().columns()) {
      for (const std::string& category : column.categories())
        spellings[{column.name(), CaseFolded(category)}] = category;
    }
  }
  for (v1::Column& column : *agreed.mutable_table()->mutable_columns()) {
    for (std::string& category : *column.mutable_categories())
      category = spellings.try_emplace({column.name(), category}, category).first->second;
  }
}

absl::Status CheckTable(const v1::DataSummary& agreed, const v1::DataSummary& own) {
  auto columns = ByName(own.table());
  for (const v1::Column& column : agreed.table().columns()) {
    const auto found = columns.find(column.name());
    if (found == columns.end()) {
      return absl::FailedPreconditionError("it has no column " + Quoted(column.name()) +
                                           ". Add it, or list it in data.csv.ignore.");
    }
    RETURN_IF_ERROR(CheckColumn(column, *found->second));
    columns.erase(found);
  }
  if (own.table().doubtful_points() && agreed.table().decimal_comma()) {
    return absl::FailedPreconditionError(
        "its numbers may have thousands or decimals, and other files have decimal commas. " +
        OfferReadings("data.csv", {{"if all the files have those", "decimal", "comma"}}));
  }
  if (own.table().width() != agreed.table().width()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "its table has ", own.table().width(), " columns without names, but the job's has ",
        agreed.table().width(), ". Give every file the same columns, or a header."));
  }
  for (const std::string& name : agreed.table().left_out()) columns.erase(name);
  std::erase_if(columns, [](const auto& entry) {
    return IsLeftOut(*entry.second) || IsEmpty(*entry.second);
  });
  if (columns.empty() || agreed.format() != kDataFormat) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("the model has no input for its column ",
                                                    Quoted(columns.begin()->first),
                                                    ". List it in data.csv.ignore."));
}

std::vector<std::string> NotesOnTable(const v1::DataSummary& agreed, const v1::DataSummary& own) {
  auto inputs = ByName(agreed.table());
  const std::set<std::string_view> left_out(agreed.table().left_out().begin(),
                                            agreed.table().left_out().end());
  Names partly;
  Names wholly;
  for (const v1::Column& column : own.table().columns()) {
    if (!inputs.contains(column.name())) {
      if (!left_out.contains(column.name())) wholly.push_back(column.name());
      continue;
    }
    const auto& listed = inputs[column.name()]->categories();
    const std::set<std::string_view> known(listed.begin(), listed.end());
    const auto is_known = [&](const std::string& category) { return known.contains(category); };
    if (column.identifier() || !std::ranges::all_of(column.categories(), is_known))
      partly.push_back(column.name());
  }
  Names notes;
  if (!partly.empty())
    notes.push_back("any category of " + ListSome(partly) + " that has no input counts as missing");
  if (!wholly.empty()) notes.push_back("left out, for having no input: " + ListSome(wholly));
  return notes;
}

std::string ChangedColumn(const v1::Table& earlier, const v1::Table& own) {
  std::set<std::string> before(earlier.left_out().begin(), earlier.left_out().end());
  for (const v1::Column& column : earlier.columns()) before.insert(column.name());
  const auto counts = [](const std::string& name) {
    return NamesRowNumber(name) == RowNumberName::kNo;
  };
  for (const v1::Column& column : own.columns()) {
    if (before.erase(column.name()) == 0 && column.identifier() && counts(column.name()))
      return column.name();
  }
  const auto gone = std::ranges::find_if(earlier.left_out(), [&](const std::string& name) {
    return before.contains(name) && counts(name);
  });
  return gone == earlier.left_out().end() ? "" : *gone;
}

}  // namespace regatta
