#include "common/security/tokens.h"

#include <algorithm>
#include <array>
#include <vector>

#include "absl/log/absl_check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/privacy/ciphers.h"

namespace regatta {
namespace {

// In the order of Role.
constexpr std::array<std::string_view, 4> kRoleNames = {"worker", "user", "viewer", "admin"};
constexpr std::string_view kTokenPrefix = "rgt_";
constexpr std::string_view kDigestPrefix = "sha256:";
constexpr size_t kTokenBytes = 32;
constexpr size_t kDigestBytes = 32;  // Of SHA-256.

std::string FormatExpiry(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", time, absl::UTCTimeZone());
}

absl::Status AddGrant(const std::vector<std::string>& words, Grants& grants) {
  if (words.size() < 3 || words.size() > 4) {
    return absl::InvalidArgumentError(
        "it is not ROLE NAME sha256:DIGEST, with an optional expiry.");
  }
  const auto* role = std::ranges::find(kRoleNames, absl::AsciiStrToLower(words[0]));
  if (role == kRoleNames.end())
    return absl::InvalidArgumentError("the role must be worker, user, viewer or admin.");
  Grant grant{static_cast<Role>(role - kRoleNames.begin()), words[1]};
  if (!CheckHolderName(grant.role, grant.name).ok()) {
    return absl::InvalidArgumentError(
        "the name must be letters, digits, '.', '_' and '-'. A worker's may end in '*'.");
  }
  std::string digest = absl::AsciiStrToLower(words[2]);
  const bool marked = digest.starts_with(kDigestPrefix);
  digest.erase(0, kDigestPrefix.size());
  if (!marked || digest.size() != 2 * kDigestBytes ||
      !std::ranges::all_of(digest, absl::ascii_isxdigit)) {
    return absl::InvalidArgumentError(
        "the third word must be sha256: and the token's 64-digit digest.");
  }
  if (words.size() == 4 &&
      !absl::ParseTime(absl::RFC3339_full, words[3], &grant.expires, nullptr)) {
    return absl::InvalidArgumentError("the expiry must be a time such as 2030-01-31T00:00:00Z.");
  }
  if (grants.emplace(digest, grant).second) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "an earlier line has the same token. Give each holder its own.");
}

}  // namespace

std::string_view RoleName(Role role) { return kRoleNames[static_cast<size_t>(role)]; }

bool Grant::Covers(std::string_view worker_id) const {
  std::string_view start = name;
  return role == Role::kWorker &&
         (absl::ConsumeSuffix(&start, "*") ? worker_id.starts_with(start) : worker_id == name);
}

absl::Status Grant::CheckIs(std::string_view worker_id) const {
  if (Covers(worker_id)) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat(
      "this is the token of ", RoleName(role), " ", name, ", which cannot act as worker ",
      Quoted(worker_id), ". Use an id that it covers, or that worker's credentials."));
}

std::string NewToken() {
  return absl::StrCat(kTokenPrefix, absl::BytesToHexString(RandomBytes(kTokenBytes)));
}

bool LooksLikeToken(std::string_view text) {
  return text.starts_with(kTokenPrefix) && text.size() == kTokenPrefix.size() + 2 * kTokenBytes;
}

absl::Status CheckHolderName(Role role, std::string_view name) {
  if (role == Role::kWorker && absl::ConsumeSuffix(&name, "*") && name.empty())
    return absl::OkStatus();
  return CheckId(name);
}

absl::StatusOr<Grants> ParseGrants(std::string_view text) {
  Grants grants;
  for (int number = 1; const std::string_view line : absl::StrSplit(text, '\n')) {
    const std::vector<std::string> words = absl::StrSplit(
        line.substr(0, line.find('#')), absl::ByAsciiWhitespace(), absl::SkipEmpty());
    if (!words.empty())
      RETURN_IF_ERROR(Prefixed(absl::StrCat("line ", number), AddGrant(words, grants)));
    ++number;
  }
  return grants;
}

std::string FormatGrants(const Grants& grants) {
  std::vector<std::string> lines;
  for (const auto& [digest, grant] : grants) {
    const bool ends = grant.expires != absl::InfiniteFuture();
    lines.push_back(absl::StrCat(RoleName(grant.role), " ", grant.name, " ", kDigestPrefix, digest,
                                 ends ? " " + FormatExpiry(grant.expires) : "", "\n"));
  }
  std::ranges::sort(lines);
  return "# ROLE NAME sha256:DIGEST [EXPIRY]\n" + absl::StrJoin(lines, "");
}

absl::StatusOr<Grant> Identify(const Grants& grants, std::string_view token, absl::Time now) {
  if (token.empty()) {
    return absl::UnauthenticatedError(
        "this needs a token. Give your folder with --credentials, or --token-file.");
  }
  // How long a search among digests takes says nothing about any token.
  const auto found = grants.find(Sha256Hex(token));
  if (found == grants.end()) {
    return absl::UnauthenticatedError(
        "the token is not known here. It was revoked, or is another cluster's. Ask for a new one.");
  }
  const Grant& grant = found->second;
  if (now < grant.expires) return grant;
  return absl::UnauthenticatedError(
      absl::StrCat("the token of ", RoleName(grant.role), " ", grant.name, " expired at ",
                   FormatExpiry(grant.expires), ". Ask for a new one."));
}

}  // namespace regatta
