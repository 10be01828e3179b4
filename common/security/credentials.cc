#include "common/security/credentials.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/json/document.h"
#include "common/security/tokens.h"

namespace regatta {
namespace {

constexpr size_t kMaxFileBytes = 16 << 20;
constexpr size_t kMaxTokenBytes = 4096;

absl::StatusOr<std::string> ReadFlagFile(const std::string& flag, const std::string& path) {
  absl::StatusOr<std::string> text = ReadSecretFile(path);
  if (!text.ok()) return Prefixed(flag, text.status());
  return text;
}

}  // namespace

void Credentials::AddTo(Command& command, const std::string& token_help) {
  command
      .AddSetting("--credentials", &folder,
                  "A folder from `coordinator credentials`, for the next four")
      .AddSetting("--tls-ca", &ca, "The certificate of the cluster's authority")
      .AddSetting("--tls-cert", &cert, "This process's certificate")
      .AddSetting("--tls-key", &key, "Its private key")
      .AddSetting("--token-file", &token_file, token_help);
}

absl::StatusOr<Credentials> Credentials::Resolve(const char* token_name) const {
  Credentials found{.ca = ca, .cert = cert, .key = key, .token_file = token_file};
  for (const std::string& path : {folder, ca, cert, key, token_file}) {
    if (!LooksLikeToken(path) && !path.starts_with("-----BEGIN")) continue;
    return absl::InvalidArgumentError(
        "a secret was given where the path of its file is wanted. Others may have seen it, so "
        "replace it.");
  }
  if (!folder.empty()) {
    const auto fill = [&](std::string& path, const char* name) {
      if (path.empty() && Exists(Path(folder) / name)) path = Path(folder) / name;
    };
    fill(found.ca, kAuthorityFile);
    fill(found.cert, kCertificateFile);
    fill(found.key, kKeyFile);
    fill(found.token_file, token_name);
    if (!found.any()) {
      return absl::InvalidArgumentError("--credentials: " + folder +
                                        " has no ca.crt, tls.crt or token that can be read. Name "
                                        "one holder's folder, such as users/NAME or workers/ID.");
    }
  }
  if (found.cert.empty() != found.key.empty())
    return absl::InvalidArgumentError("--tls-cert and --tls-key go together.");
  return found;
}

absl::StatusOr<std::optional<KeyPair>> Credentials::ReadPair() const {
  if (cert.empty()) return std::nullopt;
  KeyPair pair;
  ASSIGN_OR_RETURN(pair.certificate, ReadFlagFile("--tls-cert", cert));
  ASSIGN_OR_RETURN(pair.key, ReadFlagFile("--tls-key", key));
  const absl::StatusOr<absl::Time> expiry = ExpiryOf(pair.certificate);
  RETURN_IF_ERROR(Prefixed("--tls-cert: " + cert, expiry.status()));
  if (*expiry <= absl::Now()) {
    return absl::InvalidArgumentError(
        "--tls-cert: " + cert +
        absl::FormatTime(" expired on %Y-%m-%d", *expiry, absl::UTCTimeZone()) +
        ". Renew it with `coordinator credentials`.");
  }
  RETURN_IF_ERROR(Prefixed("--tls-key: " + key, CheckPair(pair)));
  return pair;
}

absl::StatusOr<std::string> Credentials::ReadAuthority() const {
  if (ca.empty()) return "";
  ASSIGN_OR_RETURN(std::string text, ReadFlagFile("--tls-ca", ca));
  RETURN_IF_ERROR(Prefixed("--tls-ca: " + ca, ExpiryOf(text).status()));
  return text;
}

absl::StatusOr<std::string> Credentials::ReadToken() const {
  if (token_file.empty()) return "";
  ASSIGN_OR_RETURN(std::string token, ReadFlagFile("--token-file", token_file));
  absl::StripAsciiWhitespace(&token);
  if (!token.empty() && token.size() <= kMaxTokenBytes &&
      std::ranges::all_of(token, absl::ascii_isgraph))
    return token;
  return absl::InvalidArgumentError("--token-file: " + token_file +
                                    " must hold one token and nothing else.");
}

absl::StatusOr<std::string> ReadSecretFile(const Path& path) {
  const absl::StatusOr<std::string> bytes = ReadWholeFile(path, kMaxFileBytes);
  if (!bytes.ok()) return absl::InvalidArgumentError(bytes.status().message());
  absl::StatusOr<std::string> text = DecodeText(*bytes);
  if (!text.ok()) return Prefixed(path.string(), text.status());
  return text;
}

absl::Status WriteSecretFile(const Path& path, std::string_view contents) {
  const ScratchPath fresh(path.string() + ".new");
  Discard(fresh.path());
  ASSIGN_OR_RETURN(File file, File::CreatePrivate(fresh.path()));
  RETURN_IF_ERROR(file.WriteAt(0, contents));
  return Publish(fresh.path(), path);
}

}  // namespace regatta
