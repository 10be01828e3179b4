#include "common/job/encoding.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

using Sites = std::vector<std::pair<std::string, v1::DataSummary>>;
using Columns = std::map<std::string, const v1::Column*>;

Columns ByName(const v1::Table& table) {
  Columns columns;
  for (const v1::Column& column : table.columns()) columns[column.name()] = &column;
  return columns;
}

// Numbers come first, by value.
auto PlaceOf(const std::string& key) {
  double value = 0;
  const bool number = absl::SimpleAtod(key, &value) && std::isfinite(value);
  return std::tuple(!number, number ? value : 0, key);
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

absl::Status CheckColumn(const v1::Column& agreed, const Columns& own) {
  const auto found = own.find(agreed.name());
  if (found == own.end()) {
    return absl::FailedPreconditionError("it has no column " + Quoted(agreed.name()) +
                                         ". Add it, or list it in data.csv.ignore.");
  }
  const v1::Column& column = *found->second;
  const bool text = column.identifier() || !column.categories().empty();
  if (agreed.count() > 0 ? !text : column.count() == 0 && !column.identifier())
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("its column ", Quoted(agreed.name()), " has ",
                   column.identifier() ? "identifiers"
                   : text              ? "text"
                                       : "numbers",
                   ", but the job's has ", agreed.count() > 0 ? "numbers" : "categories",
                   ". List it in data.csv.categories or data.csv.ignore."));
}

absl::Status CombineTables(const Sites& sites, v1::DataSummary& agreed) {
  std::map<std::string, v1::Column> all;
  v1::Table table;
  for (const auto& [site, data] : sites) {
    for (const v1::Column& part : data.table().columns()) {
      v1::Column& whole = all[part.name()];
      whole.set_name(part.name());
      whole.set_identifier(whole.identifier() || part.identifier());
      // If sites differ in kind, the first decides, and CheckEncoding names the other.
      if (whole.categories().empty()) AddNumbers(part, whole);
      if (whole.count() == 0) AddCategories(part, whole);
    }
    if (!data.table().has_target()) continue;
    table.mutable_target()->set_name(data.table().target().name());
    AddNumbers(data.table().target(), *table.mutable_target());
  }
  size_t width = 0;
  for (auto& [name, column] : all) {
    if (column.identifier() || (column.count() == 0 && column.categories().empty())) continue;
    width += std::max(1, column.categories_size());
    *table.add_columns() = std::move(column);
  }
  if (width == 0 || width > kMaxInputs) {
    return absl::FailedPreconditionError(absl::StrCat("the table's columns make ", width,
                                                      " inputs, not 1 to ", kMaxInputs,
                                                      ". Choose them with data.csv.features."));
  }
  *agreed.mutable_table() = std::move(table);
  agreed.clear_shape();
  agreed.add_shape(width);
  return absl::OkStatus();
}

absl::Status CombineClasses(const v1::JobSpec& job, const Sites& sites, v1::DataSummary& agreed) {
  std::vector<v1::ClassName> names;
  std::set<std::string_view> seen;
  for (const auto& [site, data] : sites) {
    std::ranges::copy_if(data.class_names(), std::back_inserter(names),
                         [&](const v1::ClassName& name) { return seen.insert(name.key()).second; });
  }
  if (names.empty()) return absl::OkStatus();
  if (names.size() < 2 || names.size() > kMaxClasses) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the data has ", names.size(), " classes, such as ", Quoted(names[0].spelling()),
        ", not 2 to ", kMaxClasses, ". Check its labels."));
  }
  // Folders are in torchvision's order, and declared classes in the job's.
  if (!job.data().has_csv()) {
    std::ranges::sort(names, {}, [](const v1::ClassName& name) { return name.key(); });
  } else if (job.data().csv().classes().empty()) {
    std::ranges::sort(names, {}, [](const v1::ClassName& name) { return PlaceOf(name.key()); });
  }
  agreed.mutable_class_names()->Assign(names.begin(), names.end());
  agreed.set_classes(names.size());
  return absl::OkStatus();
}

}  // namespace

absl::Status CombineEncodings(const v1::JobSpec& job, const Sites& sites, v1::DataSummary& agreed) {
  if (job.data().has_csv()) RETURN_IF_ERROR(CombineTables(sites, agreed));
  return CombineClasses(job, sites, agreed);
}

absl::Status CheckEncoding(const v1::DataSummary& agreed, const v1::DataSummary& own) {
  const Columns columns = ByName(own.table());
  for (const v1::Column& column : agreed.table().columns())
    RETURN_IF_ERROR(CheckColumn(column, columns));
  std::set<std::string_view> known;
  for (const v1::ClassName& name : agreed.class_names()) known.insert(name.key());
  for (const v1::ClassName& name : own.class_names()) {
    if (known.contains(name.key())) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "it has the class ", Quoted(name.spelling()), ", which the job's first workers had not. ",
        own.has_table() ? "List all of them in data.csv.classes."
                        : "Give one of those an empty folder for it."));
  }
  return absl::OkStatus();
}

double SpreadOf(const v1::Column& column) {
  return column.variance() > 0 ? std::sqrt(column.variance()) : 1;
}

uint32_t OutputsOf(const v1::JobSpec& job, const v1::DataSummary& data) {
  if (data.targets() > 0) return data.targets();
  return job.loss() == "bce" && data.classes() == 2 ? 1 : data.classes();
}

}  // namespace regatta
