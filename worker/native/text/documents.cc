#include "worker/native/text/documents.h"

#include <nlohmann/json.hpp>

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/native/text/chat.h"
#include "worker/native/text/csv.h"
#include "worker/native/text/json_records.h"
#include "worker/native/text/withheld.h"

namespace regatta {
namespace {

using nlohmann::json;
using Strings = std::vector<std::string>;

constexpr const char* kDefaultColumn = "text";
constexpr size_t kMaxUnreadNames = 20;

// What a file holds that becomes no text.
struct Omissions {
  uint64_t blank_documents = 0;
  uint64_t first_blank_line = 0;
  size_t titles = 0;
  // Columns and keys that are not read, although the user did not choose to leave them out.
  std::set<std::string> unread;

  void AddUnread(const std::string& name) {
    if (unread.size() < kMaxUnreadNames) unread.insert(Quoted(name));
  }
};

void ReportOmissions(const Path& path, const DocumentOptions& options, const Omissions& omissions) {
  const auto note = [&](const auto&... parts) {
    std::string text = absl::StrCat(Printable(path.filename().string()), ": ", parts...);
    options.note ? options.note(std::move(text)) : LogWarning(text);
  };
  if (omissions.blank_documents > 0) {
    note("documents without text are left out: ",
         FromData(absl::StrCat(omissions.blank_documents, ", the first on line ",
                               omissions.first_blank_line)),
         ".");
  }
  if (omissions.titles > 0) note("lines above the header are left out: ", omissions.titles, ".");
  if (!omissions.unread.empty()) {
    note("these columns or keys are not read: ", FromData(absl::StrJoin(omissions.unread, ", ")),
         ".");
  }
}

absl::Status AtLine(uint64_t line, const absl::Status& status) {
  return status.ok() ? status : Prefixed(absl::StrCat("line ", line), status);
}

absl::Status NoDefault(const DocumentOptions& options, std::string_view choices) {
  return absl::InvalidArgumentError(absl::StrCat("nothing is called \"text\". Choose from ",
                                                 choices, " with ", options.columns_setting, "."));
}

absl::Status HandleRecord(const Strings& cells, std::string_view label, uint64_t line,
                          const PassageHandler& handle, Omissions& omissions) {
  const std::string text = absl::StrJoin(cells, " ");
  if (!absl::StripAsciiWhitespace(text).empty()) {
    return handle({text, absl::StripAsciiWhitespace(label)});
  }
  if (omissions.blank_documents++ == 0) omissions.first_blank_line = line;
  return absl::OkStatus();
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

absl::Status ReadCsv(TextFile file, const DocumentOptions& options, const PassageHandler& handle,
                     Omissions& omissions) {
  ASSIGN_OR_RETURN(CsvReader table,
                   CsvReader::Open(std::move(file), options.header, ExpectedNames(options)));
  ASSIGN_OR_RETURN(const std::vector<size_t> columns, ChooseColumns(table, options));
  std::optional<size_t> label;
  if (!options.label.empty()) {
    ASSIGN_OR_RETURN(label, table.FindColumn(options.label));
  }
  for (size_t i = 0; options.columns.empty() && i < table.names().size(); ++i) {
    if (i != columns[0] && i != label) omissions.AddUnread(table.names()[i]);
  }
  omissions.titles = table.titles();
  Strings cells(columns.size());
  for (Strings row;;) {
    ASSIGN_OR_RETURN(const bool found, table.Next(row));
    if (!found) return absl::OkStatus();
    for (size_t i = 0; i < columns.size(); ++i) cells[i] = row[columns[i]];
    const uint64_t line = table.line();
    RETURN_IF_ERROR(
        AtLine(line, HandleRecord(cells, label ? row[*label] : "", line, handle, omissions)));
  }
}

// Makes a document of each record of one JSON file.
class JsonDocuments {
 public:
  JsonDocuments(const DocumentOptions& options, const PassageHandler& handle, Omissions& omissions)
      : options_(options), handle_(handle), omissions_(omissions), columns_(options.columns) {}

  absl::Status Take(const json& record, uint64_t line) {
    if (record.empty()) return HandleRecord({}, "", line, handle_, omissions_);
    Strings keys;
    for (const auto& entry : record.items()) keys.push_back(entry.key());
    if (options_.columns.empty()) RETURN_IF_ERROR(ChooseDefault(keys));
    Strings cells;
    for (const std::string& column : columns_) {
      ASSIGN_OR_RETURN(const std::string key, FindKey(keys, column));
      ASSIGN_OR_RETURN(cells.emplace_back(), TextOf(key, record[key]));
    }
    std::string label;
    if (!options_.label.empty()) {
      ASSIGN_OR_RETURN(const std::string key, FindKey(keys, options_.label));
      ASSIGN_OR_RETURN(label, ScalarOf(key, record[key]));
    }
    return HandleRecord(cells, label, line, handle_, omissions_);
  }

 private:
  // The first record decides the default key. A key that was chosen for being the only one must
  // remain the only one.
  absl::Status ChooseDefault(const Strings& keys) {
    for (const char* usual : {kDefaultColumn, "messages", "conversations"}) {
      if (columns_.empty() && FindName(keys, usual)) columns_ = {usual};
    }
    if (columns_.empty()) {
      columns_ = {keys[0]};
      only_key_ = true;
    }
    if (only_key_ && keys.size() > 1) {
      return NoDefault(options_, FromData(Printable(absl::StrJoin(keys, ", "), 500)));
    }
    const std::optional<size_t> text = FindName(keys, columns_[0]);
    const std::optional<size_t> label = FindName(keys, options_.label);
    for (size_t i = 0; i < keys.size(); ++i) {
      if (i != text && i != label) omissions_.AddUnread(keys[i]);
    }
    return absl::OkStatus();
  }

  // Quotes a key for a message. If it was chosen as the only key, its name is data from the file.
  std::string Spell(const std::string& key) const {
    return only_key_ ? FromData(Quoted(key)) : Quoted(key);
  }

  absl::StatusOr<std::string> FindKey(const Strings& keys, const std::string& name) const {
    if (const std::optional<size_t> index = FindName(keys, name)) return keys[*index];
    return absl::InvalidArgumentError(
        absl::StrCat("there is no key ", Spell(name), ". ",
                     FromData(Printable(SuggestChoice(name, keys), 500))));
  }

  absl::StatusOr<std::string> ScalarOf(const std::string& key, const json& value) const {
    if (value.is_string()) return value.get<std::string>();
    if (value.is_primitive()) return value.is_null() ? "" : value.dump();
    return absl::InvalidArgumentError(absl::StrCat(Spell(key), " holds an ", value.type_name(),
                                                   ". Make it a string, or choose another key."));
  }

  absl::StatusOr<std::string> TextOf(const std::string& key, const json& value) {
    if (!value.is_array() || (!value.empty() && !value[0].is_object())) return ScalarOf(key, value);
    absl::StatusOr<std::string> chat = RenderChat(
        value, [&](const std::string& unread) { omissions_.AddUnread(key + "." + unread); });
    if (!chat.ok()) return Prefixed(Spell(key), chat.status());
    return chat;
  }

  const DocumentOptions& options_;
  const PassageHandler& handle_;
  Omissions& omissions_;
  Strings columns_;
  bool only_key_ = false;
};

absl::Status ReadByFormat(TextFile file, const DocumentOptions& options,
                          const PassageHandler& handle, Omissions& omissions) {
  if (options.format == TextFormat::kText) return ReadPlain(std::move(file), options, handle);
  if (options.format == TextFormat::kCsv) {
    return ReadCsv(std::move(file), options, handle, omissions);
  }
  JsonDocuments documents(options, handle, omissions);
  return ReadJsonRecords(std::move(file), [&](const json& record, uint64_t line) {
    return AtLine(line, documents.Take(record, line));
  });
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
  Omissions omissions;
  RETURN_IF_ERROR(
      Prefixed(path.string(), ReadByFormat(std::move(file), options, handle, omissions)));
  ReportOmissions(path, options, omissions);
  return absl::OkStatus();
}

}  // namespace regatta
