#include "worker/native/text/token_folder.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"

namespace regatta {
namespace {

constexpr size_t kBufferBytes = 1 << 20;

absl::Status Flush(std::string& buffer, File& file, uint64_t& offset) {
  RETURN_IF_ERROR(file.WriteAt(offset, buffer));
  offset += buffer.size();
  buffer.clear();
  return absl::OkStatus();
}

bool MayReplace(const Path& folder) {
  const bool ours = Exists(folder / kClientsFile);
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    const auto is_of = [&](std::string_view split) {
      return name.starts_with(absl::StrCat(split, "_")) && name.ends_with(".bin");
    };
    if (!ours || (name != kClientsFile && std::ranges::none_of(kSplitNames, is_of))) return false;
  }
  return !error;
}

}  // namespace

absl::StatusOr<TokenFolder> TokenFolder::Start(const Path& parent, size_t width) {
  auto scratch =
      std::make_unique<ScratchPath>(parent / absl::StrCat(".partial-", absl::Hex(UniqueNumber())));
  RETURN_IF_ERROR(MakeFolders(scratch->path() / "new"));
  ASSIGN_OR_RETURN(File spool, File::OpenLocked(scratch->path() / "spool", /*wait=*/false));
  // The spool's name is removed, so that it takes up no space after an interruption.
  Discard(spool.path());
  return TokenFolder(std::move(scratch), std::move(spool), width);
}

absl::Status TokenFolder::Append(const std::vector<uint32_t>& ids) {
  for (const uint32_t id : ids) buffer_.append(reinterpret_cast<const char*>(&id), width_);
  return buffer_.size() < kBufferBytes ? absl::OkStatus() : Flush(buffer_, spool_, spooled_);
}

absl::StatusOr<uint64_t> TokenFolder::Write(const std::string& name,
                                            const std::vector<TokenSpan>& spans,
                                            uint32_t separator) {
  RETURN_IF_ERROR(Flush(buffer_, spool_, spooled_));
  ASSIGN_OR_RETURN(File out, File::Create(Staged() / name));
  std::string pending;
  uint64_t written = 0;
  for (const TokenSpan& span : spans) {
    if (&span != spans.data()) pending.append(reinterpret_cast<const char*>(&separator), width_);
    const uint64_t end = (span.begin + span.size) * width_;
    for (uint64_t at = span.begin * width_; at < end; at += kBufferBytes) {
      const size_t bytes = std::min(kBufferBytes, end - at);
      pending.resize(pending.size() + bytes);
      RETURN_IF_ERROR(spool_.ReadAt(at, std::span(pending).last(bytes)));
      if (pending.size() >= kBufferBytes) RETURN_IF_ERROR(Flush(pending, out, written));
    }
  }
  RETURN_IF_ERROR(Flush(pending, out, written));
  RETURN_IF_ERROR(Sync(out.path()));
  return written / width_;
}

absl::Status TokenFolder::Finish(const Path& destination, std::string_view clients) {
  RETURN_IF_ERROR(WriteWholeFile(Staged() / kClientsFile, clients));
  RETURN_IF_ERROR(Sync(Staged() / kClientsFile));
  if (Exists(destination)) {
    if (!MayReplace(destination)) {
      return absl::FailedPreconditionError(absl::StrCat(
          destination.string(),
          " holds files that this command did not write. Move them, or choose another --out."));
    }
    RETURN_IF_ERROR(Rename(destination, scratch_->path() / "old"));
  }
  return Publish(Staged(), destination);
}

}  // namespace regatta
