#include "common/json/document.h"

#include <algorithm>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/decoder.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr size_t kMaxDepth = 32;
// Objects keep their order, which makes a look-up linear.
constexpr size_t kMaxKeys = 1000;

// "line 3, column 7", for the character at `offset`. Columns count characters, not bytes.
std::string Position(std::string_view text, size_t offset) {
  size_t line = 1;
  size_t column = 1;
  for (size_t i = 0; i < std::min(offset, text.size()); ++i) {
    if (text[i] == '\n' || (text[i] == '\r' && !text.substr(i + 1).starts_with('\n'))) {
      ++line;
      column = 1;
    } else if ((static_cast<uint8_t>(text[i]) & 0xC0) != 0x80) {
      ++column;
    }
  }
  return absl::StrCat("line ", line, ", column ", column);
}

// A hint for the commonest slips, given the text before the error and the text from there on.
std::string_view Remedy(std::string_view before, std::string_view from) {
  if (from.empty()) return " Is a closing bracket or quote missing?";
  if ((from[0] == '}' || from[0] == ']') &&
      absl::StripTrailingAsciiWhitespace(before).ends_with(',')) {
    return " Remove the comma before it.";
  }
  if (from[0] == '\'' || from.starts_with("“") || from.starts_with("”")) {
    return " Use straight double quotes.";
  }
  if (from[0] == '#') return " Comments start with //.";
  if (absl::StripAsciiWhitespace(before).empty())
    return " The file must be JSON, and start with {.";
  if (from.starts_with("\u00A0")) return " Replace the no-break space with an ordinary one.";
  if (before.ends_with('\\')) return " Write a backslash as \\\\, or use / in paths.";
  if (absl::ascii_isalpha(from[0])) {
    return " Keys and text need double quotes, numbers must be finite, and true is in lower case.";
  }
  return "";
}

absl::Status SyntaxError(std::string_view text, size_t byte, std::string_view what) {
  // The library's message starts with its own position, which counts bytes, and echoes the input.
  for (const std::string_view lead : {"] ", " - "}) {
    if (const size_t at = what.find(lead); at != std::string_view::npos) {
      what.remove_prefix(at + lead.size());
    }
  }
  what = what.substr(0, what.find("; last read"));
  const size_t offset = std::min(std::max<size_t>(byte, 1) - 1, text.size());
  return absl::InvalidArgumentError(
      absl::StrCat(Position(text, offset), ": ", Printable(what, 200), ".",
                   Remedy(text.substr(0, offset), text.substr(offset))));
}

// A first pass over the text, for what the library's own parser lets through or cannot locate.
class Checker : public Json::json_sax_t {
 public:
  explicit Checker(std::string_view text) : text_(text) {}
  const absl::Status& status() const { return status_; }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(int64_t /*value*/) override { return true; }
  bool number_unsigned(uint64_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return Enter(); }
  bool end_object() override { return Leave(); }
  bool start_array(size_t /*size*/) override { return Enter(); }
  bool end_array() override { return Leave(); }

  bool key(std::string& name) override {
    levels_.back().current = name;
    if (!levels_.back().seen.insert(name).second) {
      return Fail("this key appears twice. Keep one of them.");
    }
    return levels_.back().seen.size() <= kMaxKeys ||
           Fail(absl::StrCat("an object may have at most ", kMaxKeys, " keys."));
  }

  bool parse_error(size_t byte, const std::string& /*token*/,
                   const Json::exception& error) override {
    status_ = SyntaxError(text_, byte, error.what());
    return false;
  }

 private:
  struct Level {
    std::set<std::string> seen;
    std::string current;
  };

  bool Enter() {
    levels_.emplace_back();
    return levels_.size() <= kMaxDepth ||
           Fail(absl::StrCat("brackets may nest at most ", kMaxDepth, " deep."));
  }

  bool Leave() {
    levels_.pop_back();
    return true;
  }

  bool Fail(std::string_view problem) {
    std::vector<std::string_view> path;
    for (const Level& level : levels_) {
      if (!level.current.empty()) path.push_back(level.current);
    }
    status_ = absl::InvalidArgumentError(problem);
    if (!path.empty()) status_ = Prefixed(Printable(absl::StrJoin(path, "."), 200), status_);
    return false;
  }

  std::string_view text_;
  std::vector<Level> levels_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<std::string> DecodeText(std::string_view bytes) {
  std::string text = TextDecoder().Decode(bytes, /*last=*/true);
  const size_t invalid = text.find('\0');
  if (invalid == std::string::npos) return text;
  return absl::InvalidArgumentError(absl::StrCat(Position(text, invalid), ": ", kNotText));
}

absl::StatusOr<Json> ParseDocument(std::string_view text) {
  Checker checker(text);
  if (!Json::sax_parse(text, &checker, Json::input_format_t::json, /*strict=*/true,
                       /*ignore_comments=*/true)) {
    return checker.status();
  }
  return Json::parse(text, nullptr, /*allow_exceptions=*/false, /*ignore_comments=*/true);
}

std::string PrintDocument(const Json& document, int indent) {
  return document.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace regatta
