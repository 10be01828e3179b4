#include "worker/native/text/csv.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/native/text/withheld.h"

namespace regatta {
namespace {

using Row = std::vector<std::string>;

constexpr size_t kSampleBytes = 1 << 20;
constexpr size_t kSampleRows = 200;
constexpr size_t kMaxTitleRows = 20;
// The delimiter of a table with one column, whose cells need no quotes around a comma.
constexpr char kNoDelimiter = '\n';

enum class Parsed { kRow, kUnclosedQuote, kTextAfterQuote };

// Takes what follows an opening quote from `text`, up to and with the closing one.
bool TakeQuoted(std::string_view& text, std::string& cell) {
  while (true) {
    const size_t quote = text.find('"');
    if (quote == text.npos) return false;
    cell += text.substr(0, quote);
    text.remove_prefix(quote + 1);
    if (!text.starts_with('"')) return true;
    cell += '"';
    text.remove_prefix(1);
  }
}

// Takes a row from `text`, but not the \n that ends it.
Parsed TakeRow(std::string_view& text, char delimiter, Row& row) {
  const auto ends_cell = [&](char c) { return c == delimiter || c == '\n'; };
  for (row.clear();; text.remove_prefix(1)) {
    std::string& cell = row.emplace_back();
    const size_t start = text.find_first_not_of(' ');
    const bool quoted = start != text.npos && text[start] == '"';
    if (quoted) {
      text.remove_prefix(start + 1);
      if (!TakeQuoted(text, cell)) return Parsed::kUnclosedQuote;
    }
    const std::string_view bare(text.begin(), std::ranges::find_if(text, ends_cell));
    text.remove_prefix(bare.size());
    if (!quoted) cell = bare;
    if (quoted && !absl::StripAsciiWhitespace(bare).empty()) return Parsed::kTextAfterQuote;
    if (text.empty() || text[0] == '\n') return Parsed::kRow;
  }
}

// The number of cells, without the blank ones at the end.
size_t Filled(const Row& row) {
  size_t count = row.size();
  while (count > 0 && absl::StripAsciiWhitespace(row[count - 1]).empty()) --count;
  return count;
}

// One way to read the file.
struct Layout {
  char delimiter = ',';
  // The number of non-empty rows above the table's first row.
  size_t titles = 0;
  size_t width = 0;
  bool has_expected = false;
  // The share of the sample's rows that fit.
  double fit = 0;

  auto Merit() const { return std::tuple(has_expected, fit); }
};

std::vector<Row> SampleRows(std::string_view sample, char delimiter) {
  std::vector<Row> rows;
  for (Row row; !sample.empty() && rows.size() < kSampleRows;) {
    if (TakeRow(sample, delimiter, row) != Parsed::kRow) break;
    if (Filled(row) > 0) rows.push_back(row);
    if (!sample.empty()) sample.remove_prefix(1);
  }
  return rows;
}

// A title has only a first cell, unless the expected names show where the header is.
void FindHeader(const std::vector<Row>& rows, const Row& expected, Layout& layout) {
  const auto top = rows.begin() + std::min(rows.size(), kMaxTitleRows);
  const bool single = layout.delimiter == kNoDelimiter;
  auto header = std::find_if(rows.begin(), top, [&](const Row& row) {
    return !expected.empty() && (single || row.size() > 1) &&
           std::ranges::all_of(expected, [&](const auto& name) { return !!FindName(row, name); });
  });
  // A job could otherwise name one cell of a row, and be sent the others as the columns' names.
  const auto as_wide = [&](const Row& row) { return Filled(row) >= Filled(*header); };
  const bool follows_a_row = header != top && !single && std::any_of(rows.begin(), header, as_wide);
  if (follows_a_row && DataIsWithheld()) header = top;
  layout.has_expected = header != top;
  if (header == top && !single) {
    header = std::find_if(rows.begin(), top, [](const Row& row) { return Filled(row) > 1; });
  }
  layout.titles = header == top ? 0 : header - rows.begin();
}

Layout TryDelimiter(std::string_view sample, char delimiter, bool has_header, const Row& expected) {
  Layout layout{delimiter};
  const std::vector<Row> rows = SampleRows(sample, delimiter);
  if (rows.empty()) return layout;
  if (has_header) FindHeader(rows, expected, layout);
  const Row& first = rows[layout.titles];
  layout.width = has_header ? Filled(first) : first.size();
  const auto fitting = std::count_if(rows.begin() + layout.titles, rows.end(), [&](const Row& row) {
    return row.size() >= layout.width && Filled(row) <= layout.width;
  });
  // Any file fits a single column, so that reading must lose to a table with a few bad rows.
  if (delimiter == kNoDelimiter) {
    layout.fit = 0.4;
  } else if (first.size() > 1) {
    layout.fit = static_cast<double>(fitting) / static_cast<double>(rows.size());
    if (has_header && layout.titles == 0) layout.fit = std::max(layout.fit, 0.5);
  }
  return layout;
}

// Whole lines from the file's start: enough for any titles and a few rows, however wide they are.
absl::StatusOr<std::string_view> PeekSample(TextFile& file) {
  for (size_t wanted = kSampleBytes;; wanted *= 2) {
    ASSIGN_OR_RETURN(const std::string_view ahead, file.Peek(wanted));
    if (ahead.size() < wanted) return ahead;
    if (wanted >= kMaxRowBytes || std::cmp_greater(std::ranges::count(ahead, '\n'), kMaxTitleRows))
      return ahead.substr(0, ahead.rfind('\n') + 1);
  }
}

Layout FindLayout(std::string_view sample, bool has_header, const Row& expected) {
  Layout best = TryDelimiter(sample, kNoDelimiter, has_header, expected);
  // In a tie the earlier delimiter wins, as it is the rarer in prose.
  for (const char delimiter : {'\t', ';', ',', '|'}) {
    const Layout other = TryDelimiter(sample, delimiter, has_header, expected);
    if (other.Merit() > best.Merit()) best = other;
  }
  return best;
}

}  // namespace

std::optional<size_t> FindName(const std::vector<std::string>& names, std::string_view name) {
  auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    found = std::ranges::find_if(names, [&](std::string_view other) {
      return absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(other),
                                    absl::StripAsciiWhitespace(name));
    });
  }
  if (found == names.end()) return std::nullopt;
  return found - names.begin();
}

absl::StatusOr<CsvReader> CsvReader::Open(TextFile file, bool has_header,
                                          const std::vector<std::string>& expected) {
  CsvReader reader(std::move(file));
  ASSIGN_OR_RETURN(std::string_view sample, PeekSample(reader.file_));
  // Excel's own way to name the delimiter.
  if (sample.starts_with("sep=") && sample.find('\n') == 5) {
    reader.file_.Skip(6);
    sample.remove_prefix(6);
  }
  const Layout layout = FindLayout(sample, has_header, expected);
  reader.delimiter_ = layout.delimiter;
  reader.width_ = layout.width;
  Row row;
  if (layout.width == 0) {
    // Either there is no row, or reading the first one says what is wrong with it.
    ASSIGN_OR_RETURN(const bool found, reader.NextFilled(row));
    return found ? LineError(reader.line_, "the first row may hold at most " +
                                               FormatBytes(kMaxRowBytes) + ". Shorten it.")
                 : absl::InvalidArgumentError("it has no rows.");
  }
  if (!has_header) return reader;
  for (size_t i = 0; i <= layout.titles; ++i) RETURN_IF_ERROR(reader.NextFilled(row).status());
  reader.titles_ = layout.titles;
  row.resize(layout.width);
  reader.names_ = std::move(row);
  return reader;
}

std::string CsvReader::Choices() const {
  if (names_.empty()) return absl::StrCat("1 to ", width_);
  // Only its position makes a line the header, so the names may really be data.
  return FromData(Printable(
      absl::StrJoin(names_, ", ",
                    [](std::string* out, const std::string& name) { *out += Quoted(name); }),
      500));
}

absl::StatusOr<size_t> CsvReader::FindColumn(std::string_view column) const {
  if (const std::optional<size_t> index = FindName(names_, column)) {
    if (std::ranges::count(names_, names_[*index]) == 1) return *index;
    return absl::InvalidArgumentError(absl::StrCat("several columns are called ", Quoted(column),
                                                   ". Choose one by its number, from 1."));
  }
  if (size_t number = 0; absl::SimpleAtoi(column, &number) && number >= 1 && number <= width_) {
    return number - 1;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("it has no column ", Quoted(column), ". The choices are ", Choices(), "."));
}

absl::StatusOr<bool> CsvReader::NextFilled(std::vector<std::string>& row) {
  for (size_t wanted = 1;;) {
    line_ = file_.line();
    ASSIGN_OR_RETURN(const std::string_view ahead, file_.Peek(wanted));
    if (ahead.empty()) return false;
    std::string_view rest = ahead;
    const Parsed parsed = TakeRow(rest, delimiter_, row);
    if (parsed == Parsed::kTextAfterQuote) {
      return LineError(line_, R"(text follows a closing quote. Put the whole cell in quotes, )"
                              R"(and write a quote within it as "".)");
    }
    const bool whole = parsed == Parsed::kRow && !rest.empty();
    if (!whole && ahead.size() >= wanted) {
      if (ahead.size() > kMaxRowBytes) {
        return LineError(
            line_, absl::StrCat("the row is longer than the limit of ", FormatBytes(kMaxRowBytes),
                                ". Is a quote not closed?"));
      }
      wanted = 2 * ahead.size();
      continue;
    }
    if (parsed == Parsed::kUnclosedQuote) {
      return LineError(line_, "a quote is never closed. Close it, or restore the file's end.");
    }
    file_.Skip(ahead.size() - rest.size() + (whole ? 1 : 0));
    if (Filled(row) > 0) return true;
    // A blank line is not a row, but a line of empty cells is.
    if (row.size() > 1 || ahead.starts_with('"')) ++empty_rows_;
    wanted = 1;
  }
}

absl::StatusOr<bool> CsvReader::Next(std::vector<std::string>& row) {
  empty_rows_ = 0;
  do {
    ASSIGN_OR_RETURN(const bool found, NextFilled(row));
    if (!found) return false;
    if (row.size() < width_ || Filled(row) > width_) {
      return LineError(
          line_, absl::StrCat("the row has ", Counted(row.size(), "cell"), ", but the ",
                              names_.empty() ? "first row" : "header", " has ", width_, ". ",
                              row.size() < width_ ? "Complete it or remove it."
                                                  : "Put quotes around text with the delimiter."));
    }
    row.resize(width_);
  } while (row == names_);
  return true;
}

}  // namespace regatta
