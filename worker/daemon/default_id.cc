#include "worker/daemon/default_id.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <climits>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/process.h"
#include "common/base/sha256.h"
#include "common/base/text.h"

namespace regatta {

namespace {

// Locks the id by binding a name in the abstract socket namespace, which needs no writable folder.
// Returns nothing if another process holds the id.
std::optional<Descriptor> Hold(const std::string& id) {
  Descriptor claim(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  absl::StrCat("regatta-worker-", Sha256Hex(id))
      .copy(&address.sun_path[1], sizeof address.sun_path - 1);
  const bool taken =
      bind(claim.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
      errno == EADDRINUSE;
  if (taken) return std::nullopt;
  return claim;
}

}  // namespace

DefaultId ClaimDefaultId(const Path& state_dir, const Path& data_dir) {
  const Path remembered = state_dir / "default-ids";
  std::error_code ignored;
  const std::string own =
      data_dir.empty() ? "" : std::filesystem::canonical(data_dir, ignored).string();
  // The ids that have served this data folder are tried first. Then come the ids that had no data
  // folder, or whose folder is gone and so may have moved here.
  std::vector<std::string> ids;
  std::vector<std::string> moved;
  for (const Path& note : EntriesOf(remembered)) {
    const std::string served = ReadWholeFile(note, PATH_MAX).value_or("");
    if (served == own) ids.push_back(note.filename());
    if (!own.empty() && (served.empty() || !Exists(served))) moved.push_back(note.filename());
  }
  ids.insert(ids.end(), moved.begin(), moved.end());
  const std::string host = CheckId(HostName()).ok() ? HostName() : Slug(HostName());
  for (size_t i = 0;; ++i) {
    const bool fresh = i >= ids.size();
    const std::string id = fresh ? absl::StrCat(host, "-", i - ids.size()) : ids[i];
    if (fresh && Exists(remembered / id)) continue;
    std::optional<Descriptor> claim = Hold(id);
    if (!claim) continue;
    if (MakePrivateFolders(remembered).ok()) WriteWholeFile(remembered / id, own).IgnoreError();
    return {id, *std::move(claim)};
  }
}

}  // namespace regatta
