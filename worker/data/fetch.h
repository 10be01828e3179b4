// Getting files from elsewhere. Every failure is Unavailable, and says what went wrong.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "common/base/file.h"

namespace regatta {

// Over HTTP or HTTPS, or from a file: URL. At most 256 MiB. The usual proxy variables apply.
absl::Status Download(const std::string& url, const Path& out);

// Unpacks a Debian package under `folder`/root, through this machine's apt sources. It installs
// nothing, and needs no root.
absl::Status UnpackDebianPackage(const std::string& package, const Path& folder);

}  // namespace regatta
