// Reads CSV tables as RFC 4180 defines them, and as spreadsheets and people save them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/native/text/text_file.h"

namespace regatta {

// Where `name` is in `names`: as it stands, or else apart from letter case and outer spaces.
std::optional<size_t> FindName(const std::vector<std::string>& names, std::string_view name);

// Finds out whether cells are separated by commas, semicolons, tabs or bars, and passes over titles
// above the header, empty rows and repeats of the header. Cells keep their spaces.
//
// A malformed row is InvalidArgument, naming the line.
class CsvReader {
 public:
  // `expected` are names that the caller hopes for. They help to tell the header from a title.
  static absl::StatusOr<CsvReader> Open(TextFile file, bool has_header,
                                        const std::vector<std::string>& expected);

  // Empty without a header.
  const std::vector<std::string>& names() const { return names_; }
  size_t width() const { return width_; }
  char delimiter() const { return delimiter_; }
  // A column's index, from its name or its number from 1. InvalidArgument lists the choices.
  absl::StatusOr<size_t> FindColumn(std::string_view column) const;
  // "a, b, c" or "1 to 3", for a message.
  std::string Choices() const;

  // Fills `row` with width() cells. False at the end.
  absl::StatusOr<bool> Next(std::vector<std::string>& row);
  // Where the last row began.
  uint64_t line() const { return line_; }
  // How many rows of empty cells Next passed over before the last row.
  size_t empty_rows() const { return empty_rows_; }
  // How many lines with text stand above the header.
  size_t titles() const { return titles_; }

 private:
  explicit CsvReader(TextFile file) : file_(std::move(file)) {}
  absl::StatusOr<bool> NextFilled(std::vector<std::string>& row);

  TextFile file_;
  char delimiter_ = ',';
  std::vector<std::string> names_;
  size_t width_ = 0;
  uint64_t line_ = 0;
  size_t empty_rows_ = 0;
  size_t titles_ = 0;
};

}  // namespace regatta
