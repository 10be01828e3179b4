#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/json/document.h"
#include "google/protobuf/message.h"

namespace regatta {

// Fills `message` from its proto3 JSON form. Unlike Protobuf's own parser, an error gives the
// field's path and the nearest valid choice. It handles the field types that JobSpec uses.
absl::Status ReadMessage(const Json& json, google::protobuf::Message& message);

// The field that `key` names, in snake or camel case. `path` is where `type` is, for the error.
absl::StatusOr<const google::protobuf::FieldDescriptor*> FindField(
    const google::protobuf::Descriptor& type, std::string_view key, std::string_view path);

// "a.b", or "b" at the top.
std::string JoinPath(std::string_view path, std::string_view key);

}  // namespace regatta
