// The files by which a process proves who it is.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/command_line.h"
#include "common/base/file.h"
#include "common/security/certificates.h"

namespace regatta {

// The names of those files in a folder of credentials.
inline constexpr const char* kAuthorityFile = "ca.crt";
inline constexpr const char* kCertificateFile = "tls.crt";
inline constexpr const char* kKeyFile = "tls.key";
inline constexpr const char* kTokenFile = "token";
inline constexpr const char* kAcceptedTokensFile = "tokens";

// Paths. An empty one is not used.
struct Credentials {
  std::string folder = {};
  std::string ca = {};
  std::string cert = {};
  std::string key = {};
  std::string token_file = {};

  void AddTo(Command& command, const std::string& token_help = "A file with the token to show");
  // These credentials, with the files of `folder` for the paths that are not given. `token_name` is
  // the name of the token file in that folder.
  absl::StatusOr<Credentials> Resolve(const char* token_name = kTokenFile) const;
  bool any() const { return !(ca + cert + key + token_file).empty(); }

  // The errors of these three are InvalidArgument, and name the flag. An expired certificate is an
  // error too.
  absl::StatusOr<std::optional<KeyPair>> ReadPair() const;
  // Empty without a file.
  absl::StatusOr<std::string> ReadAuthority() const;
  absl::StatusOr<std::string> ReadToken() const;
};

// A small file of text, in any encoding that a job file may have.
absl::StatusOr<std::string> ReadSecretFile(const Path& path);
// Replaces the file whole. Only its owner may read it.
absl::Status WriteSecretFile(const Path& path, std::string_view contents);

}  // namespace regatta
