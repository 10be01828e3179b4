// Named, typed buffers on the host: all that the engine sees of a model.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/stream.h"

namespace regatta {

// Tensors whose bytes belong to someone else.
struct TensorViews {
  Layout layout;
  std::vector<std::string_view> values;

  // Adds a U8 tensor of bytes that are not numbers.
  void AddBytes(std::string name, v1::TensorRole role, std::string_view bytes);
  // These views must outlive the result.
  ChunkSource Source() const;
};

struct HostTensors {
  Layout layout;
  std::vector<std::string> values;

  // Makes room for the layout `next`, reusing its memory where that fits.
  void Shape(Layout next);
  TensorViews View() const;
  // Reads the whole of a stream, or of a file.
  absl::Status Receive(const Layout& theirs, const NextChunk& next);
  absl::Status Read(TensorReader& file);
};

// Gives the digest of the file, which is not synced.
absl::StatusOr<uint32_t> WriteTensors(const Layout& layout, const ChunkSource& source,
                                      const Path& path);

}  // namespace regatta
