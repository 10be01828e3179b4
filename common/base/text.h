#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace regatta {

// `text` as one line of valid UTF-8 that cannot steer a terminal: control characters and stray
// bytes are escaped, and what lies beyond `limit` bytes becomes "...".
std::string Printable(std::string_view text, size_t limit = 2000);

// A user's text for a message: printable, short and in double quotes.
std::string Quoted(std::string_view text);

// The length of the valid UTF-8 character that starts `text`, or 0.
size_t Utf8Length(std::string_view text);

// The choice with the least edit distance to `word`, ignoring case. `choices` is not empty.
std::string Nearest(std::string_view word, const std::vector<std::string>& choices);

// "Did you mean "b"? The choices are a, b, c." Without the question if none is close.
std::string SuggestChoice(std::string_view word, const std::vector<std::string>& choices);

// Accepts ids that are safe as a file name, a label and a command-line argument.
absl::Status CheckId(std::string_view id);

// A job's name as part of a file name: at most 32 lower-case letters, digits and inner dashes.
std::string Slug(std::string_view name);

// "1 worker", "3 workers".
std::string Counted(uint64_t count, std::string_view noun);

// "1.7 MiB".
std::string FormatBytes(uint64_t bytes);

// "0.4 s", "40 s", "12 min" or "2.5 h".
std::string FormatSeconds(double seconds);

// `status` with `context` and a colon before its message.
absl::Status Prefixed(std::string_view context, const absl::Status& status);

}  // namespace regatta
