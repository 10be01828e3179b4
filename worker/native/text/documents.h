// The documents in a file of plain text, JSON records or CSV.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"

namespace regatta {

enum class TextFormat { kText, kJsonLines, kCsv };

// From "text", "jsonl" or "csv". "auto" goes by the extension of `path`.
absl::StatusOr<TextFormat> ChooseFormat(const std::string& name, const Path& path);

struct DocumentOptions {
  TextFormat format = TextFormat::kText;
  // The columns to read, whose texts are joined by a space. The default is the column called
  // "text", or else a chat's "messages" or "conversations", or else the only column.
  std::vector<std::string> columns;
  bool header = true;
  // The column that gives each document's label. May be empty.
  std::string label;
  // What the user calls `columns`, for messages.
  std::string columns_setting;
  // Is told what was left out, in sentences that name the file. By default they are logged.
  std::function<void(std::string)> note = nullptr;
};

// A document, or for plain text a part of the only one.
struct Passage {
  std::string_view text;
  // Without outer spaces.
  std::string_view label = {};
  bool ends_document = true;
};

using PassageHandler = std::function<absl::Status(const Passage&)>;

// Reads the file once, in bounded memory, leaving out blank documents. An error, the handler's too,
// names the file and the line.
absl::Status ReadDocuments(const Path& path, const DocumentOptions& options,
                           const PassageHandler& handle);

}  // namespace regatta
