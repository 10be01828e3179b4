// Named, typed buffers on the host: all that the engine sees of a model.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/stream.h"

namespace regatta {

// Tensors that lie elsewhere.
struct TensorViews {
  Layout layout;
  std::vector<std::string_view> values;

  // One more, of bytes that are no numbers.
  void AddBytes(std::string name, v1::TensorRole role, std::string_view bytes);
  // This must outlive it.
  ChunkSource Source() const;
};

struct HostTensors {
  Layout layout;
  std::vector<std::string> values;

  // Makes room for `next`, in the memory that it has where that fits.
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
