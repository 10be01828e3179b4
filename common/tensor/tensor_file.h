// Safetensors files, read and written a piece at a time so that no model has to fit in memory.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/tensor/layout.h"
#include "common/tensor/safetensors_header.h"

namespace regatta {

// Not thread-safe: it tracks how far each tensor has been read.
class TensorReader {
 public:
  // What a file's header says. Readers of one file may share it.
  struct Index {
    SafetensorsHeader header;
    uint64_t data_start = 0;
    uint32_t digest = 0;
    std::map<std::string, size_t> places;
  };

  // For a user's file. Every failure is InvalidArgument.
  static absl::StatusOr<TensorReader> OpenGiven(const Path& path);
  // For a file of our own. DataLoss if it is missing, malformed or has another digest.
  // If it has the header of `known`, that is not parsed again.
  static absl::StatusOr<TensorReader> OpenStored(const Path& path,
                                                 std::optional<uint32_t> digest = std::nullopt,
                                                 std::shared_ptr<const Index> known = nullptr);

  const std::shared_ptr<const Index>& index() const { return index_; }
  const Layout& layout() const { return index_->header.layout; }
  uint32_t digest() const { return index_->digest; }
  std::optional<size_t> Find(const std::string& name) const;
  // Where a tensor starts in the file.
  uint64_t FileOffset(size_t tensor) const {
    return index_->data_start + index_->header.offsets[tensor];
  }
  const Path& path() const { return file_.path(); }

  // Reads the next bytes of a tensor, and gives their CRC-32. The read that reaches the tensor's
  // end checks the whole tensor against its checksum (DataLoss). The next read starts the tensor
  // again.
  absl::StatusOr<uint32_t> Read(size_t tensor, std::span<char> out);
  void Rewind(size_t tensor) { cursors_[tensor] = {}; }
  // Reads every tensor through, and gives the CRC-32 of them all.
  absl::StatusOr<uint32_t> Verify();

 private:
  struct Cursor {
    uint64_t offset = 0;
    uint32_t crc = 0;
  };

  static absl::StatusOr<TensorReader> Open(const Path& path, std::shared_ptr<const Index> known);
  TensorReader(File file, std::shared_ptr<const Index> index);

  File file_;
  std::shared_ptr<const Index> index_;
  bool checks_sums_;
  std::vector<Cursor> cursors_;
};

// The file is valid only after Finish, which writes the header. It syncs nothing.
class TensorWriter {
 public:
  // Reserves the whole file's space.
  static absl::StatusOr<TensorWriter> Create(const Path& path, Layout layout);

  // Writes the next bytes of a tensor. Pass their CRC-32 if it is known already.
  absl::Status Append(size_t tensor, std::string_view bytes,
                      std::optional<uint32_t> crc = std::nullopt);
  // Gives the file's digest. Every tensor must be complete.
  absl::StatusOr<uint32_t> Finish();

 private:
  TensorWriter(File file, SafetensorsHeader header, uint64_t data_start);

  File file_;
  SafetensorsHeader header_;
  uint64_t data_start_;
  std::vector<uint64_t> written_;
};

}  // namespace regatta
