#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/base/decoder.h"
#include "common/base/file.h"

namespace regatta {

// The most that a line or a row may hold.
inline constexpr size_t kMaxRowBytes = 64 << 20;

// Reads a file or a pipe of any size as UTF-8, with every line ending as \n. What TextDecoder
// cannot read is InvalidArgument, naming the line.
class TextFile {
 public:
  static absl::StatusOr<TextFile> Open(const Path& path);

  // What lies ahead, in whole characters: at least `bytes` unless the file ends first. The result
  // is valid until the next Peek.
  absl::StatusOr<std::string_view> Peek(size_t bytes);
  // Moves past `bytes`, which must be at most what Peek gave.
  void Skip(size_t bytes);
  // The number of the line that lies ahead, counted from 1.
  uint64_t line() const { return line_; }

 private:
  explicit TextFile(File file) : file_(std::move(file)) {}
  absl::Status ReadMore();

  File file_;
  TextDecoder decoder_;
  std::string text_;
  size_t position_ = 0;
  uint64_t line_ = 1;
  bool after_return_ = false;
  bool ended_ = false;
};

// InvalidArgument: "line 3: `problem`".
absl::Status LineError(uint64_t line, std::string_view problem);

}  // namespace regatta
