#include "coordinator/cli/credentials_command.h"

#include <sys/stat.h>

#include <algorithm>
#include <iostream>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/rpc/address.h"
#include "common/security/credentials.h"
#include "common/security/tokens.h"

namespace regatta {
namespace {

constexpr double kAuthorityDays = 3650;
// The name of the viewer token with which a coordinator watches a standalone lighthouse.
constexpr const char* kCoordinator = "coordinator";

struct Holder {
  Grant grant;
  Path folder;
  std::vector<std::string> hosts = {};
  std::string token = NewToken();
};

absl::Time DaysFromNow(double days) { return absl::Now() + absl::Hours(24) * days; }

absl::StatusOr<Holder> ServerOf(const CredentialsOptions& options) {
  std::set<std::string> hosts = {"localhost", "127.0.0.1", "::1"};
  for (const std::string& host : options.hosts) {
    if (!ParseAddress("", Address{host, 0}.ToString()).ok() || std::ranges::count(host, ':') == 1) {
      return absl::InvalidArgumentError("--host: " + Quoted(host) +
                                        " is not a name or an address, without a port.");
    }
    hosts.insert(host);
  }
  return Holder{
      {Role::kViewer, kCoordinator}, Path(options.folder) / "server", {hosts.begin(), hosts.end()}};
}

absl::StatusOr<std::vector<Holder>> HoldersOf(const CredentialsOptions& options) {
  std::vector<Holder> holders;
  if (!options.hosts.empty() || !Exists(Path(options.folder) / "server" / kKeyFile)) {
    ASSIGN_OR_RETURN(holders.emplace_back(), ServerOf(options));
  }
  const absl::Time expiry =
      options.token_days == 0 ? absl::InfiniteFuture() : DaysFromNow(options.token_days);
  for (const auto& [role, names] : {std::pair(Role::kWorker, &options.workers),
                                    {Role::kUser, &options.users},
                                    {Role::kAdmin, &options.admins},
                                    {Role::kViewer, &options.viewers}}) {
    const std::string kind(RoleName(role));
    for (const std::string& name : std::set(names->begin(), names->end())) {
      RETURN_IF_ERROR(Prefixed("--" + kind, CheckHolderName(role, name)));
      if (name == kCoordinator ||
          (role == Role::kWorker && (name == "any" || name.ends_with("-any")))) {
        return absl::InvalidArgumentError(
            absl::StrCat("--", kind, ": ", name, " is reserved. Choose another name."));
      }
      holders.push_back(
          {{role, name, expiry},
           Path(options.folder) / (kind + "s") / absl::StrReplaceAll(name, {{"*", "any"}})});
    }
  }
  return holders;
}

absl::StatusOr<KeyPair> AuthorityIn(const Path& folder) {
  KeyPair authority;
  if (Exists(folder / "authority" / kAuthorityFile) || Exists(folder / "server" / kAuthorityFile)) {
    ASSIGN_OR_RETURN(authority.certificate, ReadSecretFile(folder / "authority" / kAuthorityFile));
    ASSIGN_OR_RETURN(authority.key, ReadSecretFile(folder / "authority/ca.key"));
    RETURN_IF_ERROR(Prefixed((folder / "authority").string(), CheckPair(authority)));
    return authority;
  }
  ASSIGN_OR_RETURN(authority, MakeSelfSigned({"Regatta " + Sha256Hex(NewToken()).substr(0, 8),
                                              DaysFromNow(kAuthorityDays)}));
  RETURN_IF_ERROR(MakeFolders(folder / "authority"));
  RETURN_IF_ERROR(WriteSecretFile(folder / "authority/ca.key", authority.key));
  RETURN_IF_ERROR(WriteSecretFile(folder / "authority" / kAuthorityFile, authority.certificate));
  std::cerr << "Made a new authority in " << folder.string()
            << ". To add to a running cluster, name the folder that has its authority instead.\n";
  return authority;
}

absl::Status UpdateList(const CredentialsOptions& options, const std::vector<Holder>& holders) {
  const Path path = Path(options.folder) / "server" / kAcceptedTokensFile;
  ASSIGN_OR_RETURN(const std::string text, Exists(path) ? ReadSecretFile(path) : "");
  absl::StatusOr<Grants> grants = ParseGrants(text);
  RETURN_IF_ERROR(Prefixed(path.string(), grants.status()));
  for (const std::string& name : options.revoked) {
    if (std::erase_if(*grants, [&](const auto& entry) { return entry.second.name == name; }) > 0)
      continue;
    return absl::InvalidArgumentError("--revoke: " + path.string() + " has no token of " +
                                      Quoted(name) + ". Nothing was revoked.");
  }
  for (const Holder& holder : holders) {
    for (auto& [digest, old] : *grants) {
      if (old.role == holder.grant.role && old.name == holder.grant.name)
        old.expires = std::min(old.expires, absl::Now() + options.overlap);
    }
    grants->emplace(Sha256Hex(holder.token), holder.grant);
  }
  RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  return WriteSecretFile(path, FormatGrants(*grants));
}

}  // namespace

absl::Status MakeCredentials(const CredentialsOptions& options) {
  const auto fits = [](double days) { return days >= 0 && days <= kAuthorityDays; };
  if (!fits(options.days) || options.days == 0 || !fits(options.token_days)) {
    return absl::InvalidArgumentError(
        "--days must be above 0, and it and --token-days at most 3650.");
  }
  ASSIGN_OR_RETURN(const std::vector<Holder> holders, HoldersOf(options));
  if (holders.empty() && options.revoked.empty()) {
    return absl::InvalidArgumentError(
        options.folder +
        " has its authority already. Name a --host, --worker, --user, --admin "
        "or --viewer, or one to --revoke.");
  }
  umask(S_IRWXG | S_IRWXO);
  RETURN_IF_ERROR(MakeFolders(options.folder));
  ASSIGN_OR_RETURN(const File lock,
                   File::OpenLocked(Path(options.folder) / ".lock", /*wait=*/true));
  std::vector<KeyPair> pairs;
  // Revoking alone does not need the authority's key.
  ASSIGN_OR_RETURN(const KeyPair authority,
                   holders.empty() ? KeyPair() : AuthorityIn(options.folder));
  for (const Holder& holder : holders) {
    ASSIGN_OR_RETURN(
        pairs.emplace_back(),
        Issue(authority, {holder.grant.name, DaysFromNow(options.days), holder.hosts}));
  }
  RETURN_IF_ERROR(UpdateList(options, holders));
  for (size_t i = 0; const Holder& holder : holders) {
    const KeyPair& pair = pairs[i++];
    RETURN_IF_ERROR(MakeFolders(holder.folder));
    for (const auto& [name, text] : {std::pair(kAuthorityFile, authority.certificate),
                                     {kCertificateFile, pair.certificate},
                                     {kKeyFile, pair.key},
                                     {kTokenFile, holder.token + "\n"}}) {
      RETURN_IF_ERROR(WriteSecretFile(holder.folder / name, text));
    }
    std::cout << holder.folder.string() << '\n';
  }
  std::cerr << (holders.empty() ? "" : "Give each folder to its holder, for --credentials. ")
            << "Servers need the new "
            << (Path(options.folder) / "server" / kAcceptedTokensFile).string()
            << ", and read it without a restart.\n";
  return absl::OkStatus();
}

}  // namespace regatta
