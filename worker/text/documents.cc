#include "worker/text/documents.h"

#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/text/csv.h"
#include "worker/text/withheld.h"

namespace regatta {
namespace {

using nlohmann::json;
using Strings = std::vector<std::string>;

constexpr const char* kDefaultColumn = "text";

absl::Status AtLine(uint64_t line, const absl::Status& status) {
  return status.ok() ? status : Prefixed(absl::StrCat("line ", line), status);
}

absl::Status NoDefault(const DocumentOptions& options, std::string_view choices) {
  return absl::InvalidArgumentError(absl::StrCat("nothing is called \"text\". Choose from ",
                                                 choices, " with ", options.columns_setting, "."));
}

absl::Status HandleRecord(const Strings& cells, std::string_view label,
                          const PassageHandler& handle) {
  const std::string text = absl::StrJoin(cells, " ");
  if (absl::StripAsciiWhitespace(text).empty()) return absl::OkStatus();
  return handle({text, absl::StripAsciiWhitespace(label)});
}

absl::Status ReadPlain(TextFile file, const DocumentOptions& options,
                       const PassageHandler& handle) {
  if (!options.columns.empty() || !options.label.empty()) {
    return absl::InvalidArgumentError(
        "plain text has no columns. If it is a table, set the format to csv or jsonl.");
  }
  while (true) {
    ASSIGN_OR_RETURN(const std::string_view part, file.Peek(1));
    RETURN_IF_ERROR(AtLine(file.line(), handle({part, "", part.empty()})));
    if (part.empty()) return absl::OkStatus();
    file.Skip(part.size());
  }
}

// The names that the header should have.
Strings ExpectedNames(const DocumentOptions& options) {
  Strings names = options.columns.empty() ? Strings{kDefaultColumn} : options.columns;
  names.push_back(options.label);
  std::erase_if(names, [](const std::string& name) {
    return name.find_first_not_of("0123456789") == name.npos;
  });
  return names;
}

absl::StatusOr<std::vector<size_t>> ChooseColumns(const CsvReader& table,
                                                  const DocumentOptions& options) {
  Strings columns = options.columns;
  if (columns.empty()) {
    if (table.width() > 1 && !FindName(table.names(), kDefaultColumn)) {
      return NoDefault(options, table.Choices());
    }
    columns = {table.width() == 1 ? "1" : kDefaultColumn};
  }
  std::vector<size_t> indices;
  for (const std::string& column : columns) {
    ASSIGN_OR_RETURN(indices.emplace_back(), table.FindColumn(column));
  }
  return indices;
}

absl::Status ReadCsv(TextFile file, const DocumentOptions& options, const PassageHandler& handle) {
  ASSIGN_OR_RETURN(CsvReader table,
                   CsvReader::Open(std::move(file), options.header, ExpectedNames(options)));
  ASSIGN_OR_RETURN(const std::vector<size_t> columns, ChooseColumns(table, options));
  std::optional<size_t> label;
  if (!options.label.empty()) {
    ASSIGN_OR_RETURN(label, table.FindColumn(options.label));
  }
  Strings cells(columns.size());
  for (Strings row;;) {
    ASSIGN_OR_RETURN(const bool found, table.Next(row));
    if (!found) return absl::OkStatus();
    for (size_t i = 0; i < columns.size(); ++i) cells[i] = row[columns[i]];
    RETURN_IF_ERROR(AtLine(table.line(), HandleRecord(cells, label ? row[*label] : "", handle)));
  }
}

Strings KeysOf(const json& record) {
  Strings keys;
  for (const auto& entry : record.items()) keys.push_back(entry.key());
  return keys;
}

absl::StatusOr<std::string> ValueOf(const json& record, const std::string& key) {
  auto value = record.find(key);
  if (value == record.end()) {
    const Strings keys = KeysOf(record);
    const std::optional<size_t> index = FindName(keys, key);
    if (!index) {
      return absl::InvalidArgumentError(
          absl::StrCat("there is no key ", Quoted(key), ". ",
                       FromData(Printable(SuggestChoice(key, keys), 500))));
    }
    value = record.find(keys[*index]);
  }
  if (value->is_string()) return value->get<std::string>();
  if (value->is_primitive()) return value->is_null() ? "" : value->dump();
  return absl::InvalidArgumentError(absl::StrCat(Quoted(key), " holds an ", value->type_name(),
                                                 ". Make it a string, or choose another key."));
}

absl::StatusOr<json> ParseRecord(std::string_view line) {
  constexpr std::string_view kRemedy = ". Write one whole JSON object on each line.";
  try {
    json record = json::parse(line);
    if (record.is_object()) return record;
    return absl::InvalidArgumentError(absl::StrCat("this is a JSON ", record.type_name(), kRemedy));
  } catch (const json::exception& error) {
    // The library's message starts with its own position, and echoes the input.
    std::string_view what = error.what();
    if (const size_t at = what.find(" - "); at != what.npos) what.remove_prefix(at + 3);
    return absl::InvalidArgumentError(absl::StrCat(
        "this is not JSON: ", FromData(Printable(what.substr(0, what.find("; last read")), 200)),
        kRemedy));
  }
}

// The first record settles the default of `keys`.
absl::Status ReadJsonLine(std::string_view line, const DocumentOptions& options, Strings& keys,
                          const PassageHandler& handle) {
  ASSIGN_OR_RETURN(const json record, ParseRecord(line));
  if (record.empty()) return absl::OkStatus();
  if (keys.empty()) {
    keys = KeysOf(record);
    if (keys.size() > 1 && !FindName(keys, kDefaultColumn)) {
      return NoDefault(options, FromData(Printable(absl::StrJoin(keys, ", "), 500)));
    }
    if (keys.size() > 1) keys = {kDefaultColumn};
  }
  Strings cells;
  for (const std::string& key : keys) {
    ASSIGN_OR_RETURN(cells.emplace_back(), ValueOf(record, key));
  }
  std::string label;
  if (!options.label.empty()) {
    ASSIGN_OR_RETURN(label, ValueOf(record, options.label));
  }
  return HandleRecord(cells, label, handle);
}

absl::Status ReadJsonLines(TextFile file, const DocumentOptions& options,
                           const PassageHandler& handle) {
  for (Strings keys = options.columns;;) {
    const uint64_t number = file.line();
    ASSIGN_OR_RETURN(const std::string_view line, file.TakeLine());
    if (line.empty()) return absl::OkStatus();
    if (absl::StripAsciiWhitespace(line).empty()) continue;
    RETURN_IF_ERROR(AtLine(number, ReadJsonLine(line, options, keys, handle)));
  }
}

}  // namespace

absl::StatusOr<TextFormat> ChooseFormat(const std::string& name, const Path& path) {
  if (name == "auto") {
    const std::string extension = absl::AsciiStrToLower(path.extension().string());
    if (extension == ".csv" || extension == ".tsv") return TextFormat::kCsv;
    const bool lines = extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
    return lines ? TextFormat::kJsonLines : TextFormat::kText;
  }
  if (name == "text") return TextFormat::kText;
  if (name == "jsonl") return TextFormat::kJsonLines;
  if (name == "csv") return TextFormat::kCsv;
  return absl::InvalidArgumentError(absl::StrCat(
      Quoted(name), " is not a format. ", SuggestChoice(name, {"auto", "text", "jsonl", "csv"})));
}

absl::Status ReadDocuments(const Path& path, const DocumentOptions& options,
                           const PassageHandler& handle) {
  ASSIGN_OR_RETURN(TextFile file, TextFile::Open(path));
  const auto read = options.format == TextFormat::kText  ? ReadPlain
                    : options.format == TextFormat::kCsv ? ReadCsv
                                                         : ReadJsonLines;
  return Prefixed(path.string(), read(std::move(file), options, handle));
}

}  // namespace regatta
