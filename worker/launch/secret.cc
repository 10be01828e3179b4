#include "worker/launch/secret.h"

#include <sys/stat.h>
#include <unistd.h>

#include <iostream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "common/security/credentials.h"
#include "common/security/tokens.h"

namespace regatta {
namespace {

constexpr size_t kShortestSecret = 16;
constexpr absl::Duration kSecretPoll = absl::Milliseconds(20);
constexpr absl::Duration kQuietWaitForSecret = absl::Seconds(10);

}  // namespace

absl::StatusOr<std::string> ReadLaunchSecret(const std::string& path) {
  ASSIGN_OR_RETURN(std::string secret, ReadSecretFile(path));
  if (struct stat facts{}; stat(path.c_str(), &facts) != 0 || facts.st_uid != geteuid() ||
                           (facts.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    return absl::InvalidArgumentError(
        path +
        " must be yours and have mode 0600, or others could join the launch. Run `chmod 600` "
        "on it, or name such a file with --secret-file.");
  }
  absl::StripAsciiWhitespace(&secret);
  if (secret.size() >= kShortestSecret) return secret;
  return absl::InvalidArgumentError(
      absl::StrCat(path, " must hold at least ", kShortestSecret,
                   " random characters, as from `openssl rand -hex 32`."));
}

absl::StatusOr<std::string> ObtainLaunchSecret(const internal::LaunchOrder& order) {
  const std::string& path = order.secret_file();
  if (path.empty()) return "";
  if (order.place().rank() == 0 && !Exists(path))
    RETURN_IF_ERROR(WriteSecretFile(path, NewToken() + "\n"));
  const std::string remedy = ". Ranks that share no folder need --secret-file.";
  const absl::Time start = MonotonicNow();
  for (bool said = false; !Exists(path); absl::SleepFor(kSecretPoll)) {
    if (MonotonicNow() - start > FromProto(order.job().timeouts().stall()))
      return absl::UnavailableError(
          absl::StrCat("it waited in vain for rank 0's secret in ", path, remedy));
    if (MonotonicNow() - start > kQuietWaitForSecret && !std::exchange(said, true))
      std::cerr << absl::StrCat("rank ", order.place().rank(),
                                " is waiting for rank 0's secret in ", path, remedy, "\n");
  }
  return ReadLaunchSecret(path);
}

}  // namespace regatta
