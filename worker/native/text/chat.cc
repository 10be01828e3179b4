#include "worker/native/text/chat.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

// The string under `key`. Null unless `object` is a JSON object that has one.
const std::string* StringUnder(const nlohmann::json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? nullptr : found->get_ptr<const std::string*>();
}

// A string, or a list of parts such as {"type": "text", "text": "Hello"}.
absl::StatusOr<std::string> TextOfContent(const nlohmann::json& content) {
  if (content.is_string()) return content.get<std::string>();
  absl::Status no_text =
      absl::InvalidArgumentError("its content is not all text. Make it a string.");
  if (!content.is_array()) return no_text;
  std::string text;
  for (const nlohmann::json& part : content) {
    const std::string* piece = StringUnder(part, "text");
    if (piece == nullptr) return no_text;
    text += *piece;
  }
  return text;
}

absl::StatusOr<std::string> RenderMessage(
    const nlohmann::json& message, const std::function<void(const std::string&)>& on_unread) {
  const bool share_gpt = StringUnder(message, "role") == nullptr;
  const char* role_key = share_gpt ? "from" : "role";
  const char* content_key = share_gpt ? "value" : "content";
  for (const auto& [key, value] : message.items()) {
    if (!message.is_object() || key == role_key || key == content_key || value.empty()) continue;
    if (key == "tool_calls" || key == "function_call") {
      return absl::InvalidArgumentError("it calls a tool. Write the call into its content.");
    }
    on_unread(key);
  }
  const std::string* given = StringUnder(message, role_key);
  if (given == nullptr || !message.contains(content_key)) {
    return absl::InvalidArgumentError(
        R"(it needs "role" and "content", or "from" and "value". If this is no chat, make it a )"
        "string, or choose another key.");
  }
  std::string_view role = *given;
  if (share_gpt && role == "human") role = "user";
  if (share_gpt && role == "gpt") role = "assistant";
  ASSIGN_OR_RETURN(const std::string content, TextOfContent(message[content_key]));
  return absl::StrCat(role, ": ", content);
}

}  // namespace

absl::StatusOr<std::string> RenderChat(const nlohmann::json& messages,
                                       const std::function<void(const std::string&)>& on_unread) {
  std::string text;
  for (size_t i = 0; i < messages.size(); ++i) {
    const absl::StatusOr<std::string> line = RenderMessage(messages[i], on_unread);
    if (!line.ok()) return Prefixed(absl::StrCat("message ", i + 1), line.status());
    absl::StrAppend(&text, i == 0 ? "" : "\n", *line);
  }
  return text;
}

}  // namespace regatta
