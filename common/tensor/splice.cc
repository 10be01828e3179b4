#include "common/tensor/splice.h"

#include <algorithm>

#include "common/base/status_macros.h"

namespace regatta {
namespace {

constexpr uint64_t kPieceBytes = 1 << 20;

}  // namespace

absl::Status CopyTensor(TensorReader& from, size_t tensor, TensorWriter& to, size_t place) {
  std::string piece;
  for (uint64_t left = from.layout()[tensor].Bytes(); left > 0; left -= piece.size()) {
    piece.resize(std::min(left, kPieceBytes));
    ASSIGN_OR_RETURN(const uint32_t crc, from.Read(tensor, piece));
    RETURN_IF_ERROR(to.Append(place, piece, crc));
  }
  return absl::OkStatus();
}

void Splice::Add(TensorReader file, const Choice& choose) {
  const auto shared = std::make_shared<TensorReader>(std::move(file));
  for (size_t i = 0; i < shared->layout().size(); ++i) {
    TensorInfo tensor = shared->layout()[i];
    if (!choose(tensor)) continue;
    layout_.push_back(std::move(tensor));
    origins_.push_back({shared, i});
  }
}

ChunkSource Splice::Source() {
  return [this](size_t tensor, uint64_t offset, std::span<char> out) {
    const Origin& origin = origins_[tensor];
    if (offset == 0) origin.file->Rewind(origin.tensor);
    return origin.file->Read(origin.tensor, out);
  };
}

absl::Status Splice::Write(const Path& path) {
  ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(path, layout_));
  for (size_t i = 0; i < origins_.size(); ++i) {
    RETURN_IF_ERROR(CopyTensor(*origins_[i].file, origins_[i].tensor, writer, i));
  }
  return writer.Finish().status();
}

}  // namespace regatta
