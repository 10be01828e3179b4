#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace regatta {

using Json = nlohmann::ordered_json;

// UTF-8 without a byte order mark, from UTF-8 or UTF-16 (either byte order) with or without one.
// Anything else is InvalidArgument, naming the line.
absl::StatusOr<std::string> DecodeText(std::string_view bytes);

// Parses JSON as people write it: // and /* */ comments are allowed. InvalidArgument gives the
// line and column of a syntax error, or the path of a repeated key. At most 32 levels deep.
absl::StatusOr<Json> ParseDocument(std::string_view text);

}  // namespace regatta
