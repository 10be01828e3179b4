// A replica's state as the engine sees it: named, typed buffers on the host, one at a time.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/stream.h"

namespace regatta {

// Memory that lasts as long as any copy of this does.
struct HostBytes {
  // Its values are yet to be written.
  static HostBytes Allocate(size_t size);
  static HostBytes Zeros(size_t size);
  static HostBytes CopyOf(std::string_view text);

  std::string_view view() const { return {bytes.data(), bytes.size()}; }
  template <typename Value>
  std::span<Value> As() const {
    return {reinterpret_cast<Value*>(bytes.data()), bytes.size() / sizeof(Value)};
  }

  std::span<char> bytes;
  std::shared_ptr<const void> owner;
};

// Tensors that are read one at a time, and so need never all be in memory. A source owns what it
// reads from. Unless it is in memory, it serves one thread at a time.
struct TensorSource {
  Layout layout;
  // The bytes are not to be written to.
  std::function<absl::StatusOr<HostBytes>(size_t tensor)> read;
};

TensorSource InMemory(Layout layout, std::vector<HostBytes> values);
TensorSource FromFile(TensorReader file);
// Like FromFile, for a file that Regatta wrote. It removes the file, whose space is free again once
// the source is gone.
absl::StatusOr<TensorSource> FromSpool(const Path& path);
// These two give sources that are in memory. ReadAll shares the bytes that `source` gives.
absl::StatusOr<TensorSource> ReadAll(const TensorSource& source);
absl::StatusOr<TensorSource> ReceiveAll(const Layout& layout, const NextChunk& next);

TensorSource Concatenated(TensorSource first, TensorSource second);
// The tensors that have one of these roles.
TensorSource WithRoles(TensorSource source, std::initializer_list<v1::TensorRole> roles);

// The result serves one stream, which reads each tensor from its start.
ChunkSource ChunksOf(TensorSource source);

}  // namespace regatta
