#include "worker/daemon/default_id.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "common/base/process.h"
#include "common/base/text.h"

namespace regatta {

DefaultId ClaimDefaultId() {
  const std::string name = HostName();
  const std::string host = CheckId(name).ok() ? name : Slug(name);
  // A name in the abstract socket namespace is a lock that needs no writable folder.
  Descriptor claim(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  for (int number = 0;; ++number) {
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    absl::StrCat("regatta-worker-", number).copy(&address.sun_path[1], sizeof address.sun_path - 1);
    if (bind(claim.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
        errno != EADDRINUSE) {
      return {absl::StrCat(host, "-", number), std::move(claim)};
    }
  }
}

}  // namespace regatta
