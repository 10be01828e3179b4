#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "absl/status/statusor.h"

namespace regatta {

// A JSON array of messages as text: "ROLE: CONTENT" for each, with a newline between them. A
// message has "role" and "content", or ShareGPT's "from" and "value", whose "human" and "gpt"
// become "user" and "assistant". `on_unread` is given each other key that has a value.
//
// InvalidArgument: it is no chat, or holds what text cannot show, such as an image or a tool call.
absl::StatusOr<std::string> RenderChat(const nlohmann::json& messages,
                                       const std::function<void(const std::string&)>& on_unread);

}  // namespace regatta
