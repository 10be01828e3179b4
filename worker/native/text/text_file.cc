#include "worker/native/text/text_file.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"

namespace regatta {
namespace {

constexpr size_t kBlockBytes = 1 << 18;

// The block is short only at the file's end.
absl::StatusOr<std::string> ReadBlock(const File& file) {
  std::string block(kBlockBytes, '\0');
  size_t size = 0;
  for (ssize_t got = 1; got > 0 && size < block.size(); size += got) {
    got = TEMP_FAILURE_RETRY(read(file.descriptor(), &block[size], block.size() - size));
    if (got < 0) return FileError(errno, "read", file.path());
  }
  block.resize(size);
  return block;
}

}  // namespace

absl::Status LineError(uint64_t line, std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat("line ", line, ": ", problem));
}

absl::StatusOr<TextFile> TextFile::Open(const Path& path) {
  ASSIGN_OR_RETURN(File file, File::OpenToRead(path));
  return TextFile(std::move(file));
}

absl::Status TextFile::ReadMore() {
  ASSIGN_OR_RETURN(const std::string block, ReadBlock(file_));
  ended_ = block.size() < kBlockBytes;
  text_.erase(0, std::exchange(position_, 0));
  for (const char c : decoder_.Decode(block, ended_)) {
    if (c == '\0') return LineError(line_ + std::ranges::count(text_, '\n'), kNotText);
    if (c != '\n' || !after_return_) text_ += c == '\r' ? '\n' : c;
    after_return_ = c == '\r';
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string_view> TextFile::Peek(size_t bytes) {
  while (!ended_ && text_.size() - position_ < bytes) RETURN_IF_ERROR(ReadMore());
  return std::string_view(text_).substr(position_);
}

void TextFile::Skip(size_t bytes) {
  line_ += std::ranges::count(std::string_view(text_).substr(position_, bytes), '\n');
  position_ += bytes;
}

}  // namespace regatta
