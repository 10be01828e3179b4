#include "worker/native/huggingface/settings.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace regatta {
namespace {

constexpr size_t kMaxTokenBytes = 1 << 16;
constexpr int64_t kDefaultPatienceSeconds = 10;
constexpr absl::Duration kMaxPatience = absl::Hours(1);

// An empty variable counts as unset.
std::string Variable(const char* name, std::string_view fallback = "") {
  const char* value = std::getenv(name);
  return std::string(value != nullptr && *value != '\0' ? value : fallback);
}

bool IsTrue(const char* name) {
  const std::string value = absl::AsciiStrToUpper(Variable(name));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

// Expands ~, $NAME and ${NAME}, which a service's unit file or a container's settings leave as they
// are.
Path Expanded(std::string path) {
  if (path == "~" || path.starts_with("~/")) path.replace(0, 1, Variable("HOME", "."));
  for (size_t at = path.find('$'); at != std::string::npos; at = path.find('$', at)) {
    const size_t braces = path[at + 1] == '{' ? 1 : 0;
    const size_t begin = at + 1 + braces;
    size_t end = begin;
    while (absl::ascii_isalnum(path[end]) || path[end] == '_') ++end;
    const char* value = std::getenv(path.substr(begin, end - begin).c_str());
    if (value == nullptr || (braces == 1 && path[end] != '}')) {
      at = end;
      continue;
    }
    path.replace(at, end + braces - at, value);
    at += std::string_view(value).size();
  }
  return path;
}

std::string FindToken(const Path& file) {
  if (IsTrue("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  const auto cleaned = [](std::string token) {
    std::erase_if(token, [](char c) { return c == '\r' || c == '\n'; });
    return std::string(absl::StripAsciiWhitespace(token));
  };
  std::string token = cleaned(Variable("HF_TOKEN"));
  if (!token.empty()) return token;
  return cleaned(ReadWholeFile(file, kMaxTokenBytes).value_or(""));
}

absl::Duration Patience(const char* name) {
  int64_t seconds = 0;
  if (!absl::SimpleAtoi(Variable(name), &seconds) || seconds <= 0) {
    seconds = kDefaultPatienceSeconds;
  }
  return std::min(absl::Seconds(seconds), kMaxPatience);
}

}  // namespace

HubSettings ReadHubSettings() {
  const Path home = Expanded(
      Variable("HF_HOME", absl::StrCat(Variable("XDG_CACHE_HOME", "~/.cache"), "/huggingface")));
  HubSettings settings;
  settings.endpoint = Variable("HF_ENDPOINT", "https://huggingface.co");
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  settings.cache = Expanded(Variable("HF_HUB_CACHE", (home / "hub").string()));
  settings.token_file = Expanded(Variable("HF_TOKEN_PATH", (home / "token").string()));
  settings.token = FindToken(settings.token_file);
  const char* offline =
      Variable("HF_HUB_OFFLINE").empty() ? "TRANSFORMERS_OFFLINE" : "HF_HUB_OFFLINE";
  if (IsTrue(offline)) settings.offline_by = offline;
  settings.describe_patience = Patience("HF_HUB_ETAG_TIMEOUT");
  settings.download_patience = Patience("HF_HUB_DOWNLOAD_TIMEOUT");
  return settings;
}

}  // namespace regatta
