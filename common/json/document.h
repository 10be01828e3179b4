#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace regatta {

using Json = nlohmann::ordered_json;

// A whole file through TextDecoder. InvalidArgument names the line at which it is not text.
absl::StatusOr<std::string> DecodeText(std::string_view bytes);

// Parses JSON as people write it: // and /* */ comments are allowed. InvalidArgument gives the
// line and column of a syntax error, or the path of a repeated key. At most 32 levels deep.
absl::StatusOr<Json> ParseDocument(std::string_view text);

// The document as text, on one line unless it has an indent. Bytes that are not UTF-8 become
// U+FFFD, where the library's default is to throw.
std::string PrintDocument(const Json& document, int indent = -1);

}  // namespace regatta
