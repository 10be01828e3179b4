#include "worker/text/text_file.h"

#include <unicode/ucnv.h>
#include <unicode/ustring.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr size_t kBlockBytes = 1 << 18;

// Short only at the file's end.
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

// Takes a byte order mark off `start`. Without one, UTF-16 shows in the zero half of an ASCII
// character.
const char* TakeEncoding(std::string_view& start) {
  UErrorCode error = U_ZERO_ERROR;
  int32_t length = 0;
  const char* marked = ucnv_detectUnicodeSignature(start.data(), start.size(), &length, &error);
  if (marked != nullptr && std::string_view(marked) != "UTF-7") {
    start.remove_prefix(length);
    return marked;
  }
  if (start.size() < 2) return "UTF-8";
  return start[0] == '\0' ? "UTF-16BE" : start[1] == '\0' ? "UTF-16LE" : "UTF-8";
}

}  // namespace

struct TextFile::Decoder {
  explicit Decoder(const char* encoding) {
    UErrorCode error = U_ZERO_ERROR;
    converter.adoptInstead(ucnv_open(encoding, &error));
    ucnv_setToUCallBack(converter.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr,
                        &error);
  }

  // A character that `bytes` cut short is held back. The first bad one becomes a final NUL.
  std::string Decode(std::string_view bytes, bool last) {
    constexpr size_t kHeldBack = 4;
    std::vector<UChar> units(bytes.size() + kHeldBack);
    UChar* end = units.data();
    const char* from = bytes.data();
    UErrorCode error = U_ZERO_ERROR;
    ucnv_toUnicode(converter.getAlias(), &end, end + units.size(), &from, from + bytes.size(),
                   nullptr, static_cast<UBool>(last), &error);
    std::string text(3 * units.size(), '\0');
    int32_t length = 0;
    UErrorCode unpaired = U_ZERO_ERROR;
    u_strToUTF8(text.data(), text.size(), &length, units.data(), end - units.data(), &unpaired);
    text.resize(length);
    if (U_FAILURE(error) || U_FAILURE(unpaired)) text += '\0';
    return text;
  }

  icu::LocalUConverterPointer converter;
};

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
  std::string_view bytes = block;
  if (decoder_ == nullptr) decoder_ = std::make_shared<Decoder>(TakeEncoding(bytes));
  text_.erase(0, std::exchange(position_, 0));
  for (const char c : decoder_->Decode(bytes, ended_)) {
    if (c == '\0') {
      return LineError(
          line_ + std::ranges::count(text_, '\n'),
          "this is neither UTF-8 nor UTF-16, or has a NUL. Save the file as UTF-8 text.");
    }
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

absl::StatusOr<std::string_view> TextFile::TakeLine() {
  for (size_t searched = 0; searched <= kMaxRowBytes;) {
    ASSIGN_OR_RETURN(std::string_view ahead, Peek(searched + 1));
    const size_t end = ahead.find('\n', searched);
    if (end != ahead.npos || ahead.size() == searched) {
      if (end != ahead.npos) ahead = ahead.substr(0, end + 1);
      Skip(ahead.size());
      return ahead;
    }
    searched = ahead.size();
  }
  return LineError(line_, absl::StrCat("it is longer than the limit of ", FormatBytes(kMaxRowBytes),
                                       ". Split it."));
}

}  // namespace regatta
