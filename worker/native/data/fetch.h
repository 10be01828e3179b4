// Getting files from elsewhere. Unless stated, every failure is Unavailable, and says what went
// wrong.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/base/file.h"

namespace regatta {

// Downloads at most 256 MiB over HTTP or HTTPS, or from a file: URL. The usual proxy variables
// apply.
absl::Status Download(const std::string& url, const Path& out);

struct HttpRequest {
  std::string url;
  // The token is sent only to the scheme, host and port of `url`, even after a redirect.
  std::string bearer_token;
  // How long the server may be silent.
  absl::Duration patience;
  // Is called at least once a second.
  std::function<void()> tick;
};

struct HttpReply {
  int64_t code = 0;
  // By lower-case name.
  std::map<std::string, std::string> headers;
  // Where the reply redirects to, if it does.
  std::string location;
  // Whether `location` has the scheme, host and port of the request.
  bool same_origin = false;
  // How long its Retry-After header asks the client to wait.
  absl::Duration retry_after;
};

// Takes the bytes at an offset of a file. An error ends the transfer, and is its result.
using Receiver = std::function<absl::Status(uint64_t offset, std::string_view bytes)>;

// For HttpHead and HttpGet, any HTTP status is a reply, and a bad URL or certificate is
// FailedPrecondition. HttpHead follows no redirect.
absl::StatusOr<HttpReply> HttpHead(const HttpRequest& request);
// Follows redirects, and has no limit on size. A server may ignore `from` and start at 0.
absl::StatusOr<HttpReply> HttpGet(const HttpRequest& request, uint64_t from,
                                  const Receiver& receive);

// `text` as one segment of a URL's path.
std::string EscapeForUrl(const std::string& text);

// Unpacks a Debian package under `folder`/root, through this machine's apt sources. It installs
// nothing, and needs no root.
absl::Status UnpackDebianPackage(const std::string& package, const Path& folder);

}  // namespace regatta
