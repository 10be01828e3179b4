// What the cells of a table say, as people and spreadsheets write them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace regatta {

// Without outer white space, that of Unicode too.
std::string_view Trimmed(std::string_view text);

// Trimmed and in lower case, with accents composed: what names are matched by.
std::string Folded(std::string_view text);

// The same for a category or a class, of which "1", "1.0" and "1,0" are one.
std::string CategoryKey(std::string_view text);

// Empty, "NA", "?" and their like.
bool IsMissing(std::string_view text);

// A finite number whose decimal mark is `mark`, '.' or ','. Thousands may be set off by the other
// one, by spaces or by apostrophes.
std::optional<double> ParseNumber(std::string_view text, char mark);

}  // namespace regatta
