// What the cells of a table say, as people and spreadsheets write them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace regatta {

// Without outer white space, that of Unicode too.
std::string_view Trimmed(std::string_view text);

// Trimmed and in lower case, with accents composed: what columns are matched by.
std::string Folded(std::string_view text);
// Trimmed, with accents composed: what categories and classes are matched by.
std::string Literal(std::string_view text);
// "1" for "1.0", "1,0" and "1.0e+00", as programs rewrite a whole number. Other text stays as it
// is.
std::string WithoutZeroDecimals(std::string_view text);

// Empty, "NA", "?" and their like.
bool IsMissing(std::string_view text);
// "None", "-" or ".". Among numbers they are missing, and among words they are words.
bool IsPlaceholder(std::string_view text);

// Takes a percent sign or a currency's sign off a cell, and gives it. Empty if there is none.
std::string_view TakeUnit(std::string& cell);

// Under format 0, what a category or a class is matched by, and whether it is missing.
std::string Format0Key(std::string_view text);
bool IsFormat0Missing(std::string_view text);

// A finite number whose decimal mark is `mark`, '.' or ','. Thousands may be set off by the other
// one, by spaces or by apostrophes.
std::optional<double> ParseNumber(std::string_view text, char mark);

}  // namespace regatta
