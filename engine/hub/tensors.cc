#include "engine/hub/tensors.h"

#include <algorithm>

#include "common/base/status_macros.h"

namespace regatta {

void TensorViews::AddBytes(std::string name, v1::TensorRole role, std::string_view bytes) {
  layout.push_back({std::move(name), DType::kU8, {bytes.size()}, role});
  values.push_back(bytes);
}

ChunkSource TensorViews::Source() const {
  return [this](size_t tensor, uint64_t offset, std::span<char> out) -> absl::StatusOr<uint32_t> {
    values[tensor].copy(out.data(), out.size(), offset);
    return Crc32({out.data(), out.size()});
  };
}

void HostTensors::Shape(Layout next) {
  layout = std::move(next);
  values.resize(layout.size());
  for (size_t i = 0; i < layout.size(); ++i) values[i].resize(layout[i].Bytes());
}

TensorViews HostTensors::View() const { return {layout, {values.begin(), values.end()}}; }

absl::Status HostTensors::Receive(const Layout& theirs, const NextChunk& next) {
  Shape(theirs);
  return ReceiveTensors(layout, next, [this](const v1::TensorChunk& chunk) {
    std::ranges::copy(chunk.data(), &values[chunk.tensor()][chunk.offset()]);
    return absl::OkStatus();
  });
}

absl::Status HostTensors::Read(TensorReader& file) {
  Shape(file.layout());
  for (size_t i = 0; i < layout.size(); ++i) {
    file.Rewind(i);
    RETURN_IF_ERROR(file.Read(i, values[i]).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> WriteTensors(const Layout& layout, const ChunkSource& source,
                                      const Path& path) {
  ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(path, layout));
  v1::TensorChunk chunk;
  absl::Status written;
  const absl::Status read = SendTensors(layout, source, chunk, [&] {
    written = writer.Append(chunk.tensor(), chunk.data(), chunk.crc32());
    return written.ok();
  });
  RETURN_IF_ERROR(written);
  RETURN_IF_ERROR(read);
  return writer.Finish();
}

}  // namespace regatta
