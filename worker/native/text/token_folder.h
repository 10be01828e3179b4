#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "worker/native/text/deal.h"

namespace regatta {

// Says what is in the folder, and marks it as one that may be replaced.
inline constexpr const char* kClientsFile = "clients.json";

// Makes a folder of token files, which appears whole or not at all. Tokens wait in a scratch file
// until it is known where they go, so that they need not fit in memory.
class TokenFolder {
 public:
  // Starts a scratch folder in `parent`. Each id takes `width` bytes.
  static absl::StatusOr<TokenFolder> Start(const Path& parent, size_t width);

  absl::Status Append(const std::vector<uint32_t>& ids);
  uint64_t tokens() const { return (spooled_ + buffer_.size()) / width_; }

  // Writes the spans with `separator` between them, and gives the number of tokens.
  absl::StatusOr<uint64_t> Write(const std::string& name, const std::vector<TokenSpan>& spans,
                                 uint32_t separator);
  // Adds kClientsFile, and moves the folder to `destination`. FailedPrecondition if something is
  // there that an earlier Finish did not put there.
  absl::Status Finish(const Path& destination, std::string_view clients);

 private:
  TokenFolder(std::unique_ptr<ScratchPath> scratch, File spool, size_t width)
      : scratch_(std::move(scratch)), spool_(std::move(spool)), width_(width) {}
  Path Staged() const { return scratch_->path() / "new"; }

  std::unique_ptr<ScratchPath> scratch_;
  File spool_;
  size_t width_;
  uint64_t spooled_ = 0;
  std::string buffer_;
};

}  // namespace regatta
