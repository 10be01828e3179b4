// A repository on the hub, over HTTP.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "worker/native/data/fetch.h"
#include "worker/native/huggingface/settings.h"

namespace regatta {

bool IsCommit(std::string_view revision);
// Whether `name` can only mean an entry of the folder that it is looked up in.
bool IsPlainName(std::string_view name);

// What the hub says of a file. The names are safe in a path.
struct RemoteFile {
  std::string name;
  std::string commit;
  // Empty if the repository has no such file.
  std::string etag;
  std::optional<uint64_t> size;
  // Whether the hub said outright that there is no such file. A mirror's bare 404 may not last.
  bool surely_absent = false;
};

// Errors are NotFound if there is no such revision, and FailedPrecondition if the server refuses or
// is not a hub. Unavailable may go away by itself, and has already been retried if the settings say
// so. Messages leave out the repository's name.
class Remote {
 public:
  Remote(HubSettings settings, std::string repository, std::function<void()> tick);

  absl::StatusOr<RemoteFile> Describe(const std::string& revision, const std::string& name) const;
  // Downloads the whole file to `partial`, and checks it. It goes on from what an earlier attempt
  // left there, if a checksum can show the result to be right.
  absl::Status Download(const RemoteFile& file, const Path& partial) const;

 private:
  std::string UrlOf(const std::string& revision, const std::string& name) const;
  absl::StatusOr<HttpReply> Head(const std::string& url) const;
  absl::Status Receive(const RemoteFile& file, const Path& partial, uint64_t from) const;

  HubSettings settings_;
  std::string repository_;
  std::function<void()> tick_;
};

}  // namespace regatta
