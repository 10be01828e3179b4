// Functions that interpret a table's cells, as people and spreadsheets write them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace regatta {

// The text without outer white space, including Unicode's spaces.
std::string_view Trimmed(std::string_view text);

// The text trimmed and in lower case, with accents composed. Columns are matched in this form.
std::string Folded(std::string_view text);
// The text trimmed, with accents composed. Categories and classes are matched in this form.
std::string Literal(std::string_view text);
// "1" for "1.0", "1,0" and "1.0e+00", as programs rewrite a whole number. Other text stays as it
// is.
std::string WithoutZeroDecimals(std::string_view text);

// Whether the cell is empty, "NA", "?" or the like.
bool IsMissing(std::string_view text);
// Whether the cell is "None", "-" or ".". Among numbers these are missing values, and among words
// they are words.
bool IsPlaceholder(std::string_view text);

// Takes a percent sign or a currency's sign off a cell, and returns the sign. Empty if there is
// none.
std::string_view TakeUnit(std::string& cell);

// For a job of data format 0 (see format0.h): the form in which a category or a class is matched,
// and whether it is missing.
std::string Format0Key(std::string_view text);
bool IsFormat0Missing(std::string_view text);

// A finite number whose decimal mark is `mark`, '.' or ','. Thousands may be set off by the other
// one, by spaces or by apostrophes.
std::optional<double> ParseNumber(std::string_view text, char mark);

}  // namespace regatta
