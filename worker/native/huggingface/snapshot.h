// One repository's part of the cache, laid out and locked as huggingface_hub does it:
//
//   models--OWNER--NAME/refs/REVISION           holds the commit that it last named
//                       blobs/ETAG              a file's contents
//                       snapshots/COMMIT/FILE   links to a blob
//                       .no_exist/COMMIT/FILE   says that the commit has no such file
//   .locks/models--OWNER--NAME/ETAG.lock
//
// Invariant: a blob, a link or a ref is there whole or not at all, so readers take no lock.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "worker/native/huggingface/remote.h"

namespace regatta {

class PretrainedCache {
 public:
  PretrainedCache(const Path& cache, const std::string& repository);

  Path FolderOf(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  std::optional<std::string> CommitOf(const std::string& revision) const;
  bool KnownAbsent(const std::string& commit, const std::string& name) const;

  // These two only save later work, so a cache that cannot be written is no failure.
  void NoteCommit(const std::string& revision, const std::string& commit) const;
  void NoteAbsent(const std::string& commit, const std::string& name) const;

  // Puts the file into its commit's folder. Of several processes, one downloads and the rest wait.
  absl::Status Add(const RemoteFile& file, const Remote& remote,
                   const std::function<void()>& tick) const;

 private:
  Path folder_;
  Path locks_;
};

}  // namespace regatta
