#include "common/tensor/safetensors_header.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

using nlohmann::json;

constexpr int kFormatVersion = 1;
constexpr int kMaxDepth = 4;
// Parsing takes about a hundred bytes for each JSON value. A tensor of four dimensions has twelve
// values.
constexpr size_t kMaxValues = 20 * kMaxTensors;
constexpr const char* kMetadata = "__metadata__";

absl::StatusOr<json> ParseShallow(std::string_view text) {
  // Brackets within strings do not nest.
  int depth = 0;
  size_t values = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quoted && c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (!quoted)
      depth += static_cast<int>(c == '[' || c == '{') - static_cast<int>(c == ']' || c == '}');
    if (depth > kMaxDepth) return absl::InvalidArgumentError("its header is nested too deeply.");
    if (!quoted && (c == ',' || c == '[' || c == '{') && ++values > kMaxValues) {
      return absl::InvalidArgumentError(
          absl::StrCat("its header has more in it than the limit of ", kMaxTensors, " tensors."));
    }
  }
  json parsed = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!parsed.is_object()) return absl::InvalidArgumentError("its header is not a JSON object.");
  return parsed;
}

absl::StatusOr<std::vector<uint64_t>> Sizes(const json& list) {
  if (!list.is_array() || !std::ranges::all_of(list, &json::is_number_unsigned)) {
    return absl::InvalidArgumentError("a shape or offset in its header is not a whole number.");
  }
  return list.get<std::vector<uint64_t>>();
}

// Names, roles, aliases and checksums: from our metadata, or else as for anyone's state dict.
absl::StatusOr<SafetensorsHeader> ListTensors(const json& document) {
  SafetensorsHeader header;
  if (!document.contains(kMetadata) || !document[kMetadata].contains("regatta")) {
    for (const auto& [name, unused] : document.items()) {
      if (name != kMetadata) header.layout.push_back({.name = name, .shape = {}});
    }
    return header;
  }
  ASSIGN_OR_RETURN(const json own, ParseShallow(document[kMetadata]["regatta"].get<std::string>()));
  if (own.at("version") != kFormatVersion) {
    return absl::InvalidArgumentError("a newer Regatta wrote it. Upgrade this one.");
  }
  for (const json& entry : own.at("tensors")) {
    header.layout.push_back({.name = entry.at("name"),
                             .shape = {},
                             .role = entry.at("role"),
                             .aliases = entry.value("aliases", std::vector<std::string>())});
    if (!absl::SimpleHexAtoi(entry.at("crc32").get<std::string>(),
                             &header.checksums.emplace_back())) {
      return absl::InvalidArgumentError("a checksum in its header is not a number.");
    }
  }
  return header;
}

absl::StatusOr<SafetensorsHeader> Decode(std::string_view text, uint64_t data_bytes) {
  ASSIGN_OR_RETURN(const json document, ParseShallow(text));
  ASSIGN_OR_RETURN(SafetensorsHeader header, ListTensors(document));
  std::vector<std::pair<uint64_t, uint64_t>> spans;
  for (TensorInfo& tensor : header.layout) {
    const json& entry = document.at(tensor.name);
    const std::string dtype = entry.at("dtype");
    const std::optional<DType> parsed = ParseDType(dtype);
    if (!parsed) {
      return absl::InvalidArgumentError(absl::StrCat(
          "tensor ", Quoted(tensor.name), " has the unsupported dtype ", Quoted(dtype), "."));
    }
    tensor.dtype = *parsed;
    ASSIGN_OR_RETURN(tensor.shape, Sizes(entry.at("shape")));
    ASSIGN_OR_RETURN(const std::vector<uint64_t> span, Sizes(entry.at("data_offsets")));
    if (span.size() != 2 || span[1] < span[0] || span[1] - span[0] != tensor.Bytes()) {
      return absl::InvalidArgumentError(
          absl::StrCat("the offsets of tensor ", Quoted(tensor.name), " do not fit its shape."));
    }
    header.offsets.push_back(span[0]);
    spans.emplace_back(span[0], span[1]);
  }
  RETURN_IF_ERROR(CheckLayout(header.layout));
  std::ranges::sort(spans);
  uint64_t end = 0;
  for (const auto& [from, to] : spans) {
    if (from != end) return absl::InvalidArgumentError("its tensors overlap or leave gaps.");
    end = to;
  }
  if (end != data_bytes) {
    return absl::InvalidArgumentError(absl::StrCat("its header describes ", end,
                                                   " bytes of data, but there are ", data_bytes,
                                                   end > data_bytes ? ": it is truncated." : "."));
  }
  return header;
}

}  // namespace

SafetensorsHeader PlanHeader(Layout layout) {
  std::vector<size_t> order(layout.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return ElementSize(layout[i].dtype); });
  std::vector<uint64_t> offsets(layout.size());
  uint64_t end = 0;
  for (const size_t i : order) offsets[i] = std::exchange(end, end + layout[i].Bytes());
  return {std::move(layout), std::move(offsets), std::vector<uint32_t>(order.size())};
}

std::string EncodeHeader(const SafetensorsHeader& header) {
  json document;
  json own = {{"version", kFormatVersion}};
  for (size_t i = 0; i < header.layout.size(); ++i) {
    const TensorInfo& tensor = header.layout[i];
    document[tensor.name] = {
        {"dtype", DTypeName(tensor.dtype)},
        {"shape", tensor.shape},
        {"data_offsets", {header.offsets[i], header.offsets[i] + tensor.Bytes()}}};
    json entry = {{"name", tensor.name},
                  {"role", tensor.role},
                  {"crc32", absl::StrFormat("%08x", header.checksums[i])}};
    if (!tensor.aliases.empty()) entry["aliases"] = tensor.aliases;
    own["tensors"].push_back(std::move(entry));
  }
  document[kMetadata] = {{"format", "pt"}, {"regatta", own.dump()}};
  std::string text = document.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

absl::StatusOr<SafetensorsHeader> DecodeHeader(std::string_view text, uint64_t data_bytes) {
  try {
    return Decode(text, data_bytes);
  } catch (const json::exception& error) {
    return absl::InvalidArgumentError("its header is malformed: " + Printable(error.what(), 200));
  }
}

}  // namespace regatta
