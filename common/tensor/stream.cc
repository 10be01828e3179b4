#include "common/tensor/stream.h"

#include <algorithm>
#include <array>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

// Loopback throughput peaks near this size.
constexpr uint64_t kChunkBytes = 1 << 20;
constexpr uint64_t kMaxChunkBytes = 4 << 20;

constexpr std::string_view kRejectionKey = "regatta/rejection";

absl::Status CheckChunk(const v1::TensorChunk* chunk, const TensorInfo& info, size_t tensor,
                        uint64_t offset) {
  const auto refuse = [&](Rejection rejection, std::string_view problem) {
    return Refusal(rejection, absl::StrCat("tensor ", Quoted(info.name), " ", problem, "."));
  };
  if (chunk == nullptr) {
    return refuse(Rejection::kTruncated,
                  absl::StrCat("ends after ", offset, " of ", info.Bytes(), " bytes"));
  }
  const std::string& data = chunk->data();
  if (chunk->tensor() != tensor || chunk->offset() != offset) {
    return refuse(Rejection::kInvalid, absl::StrCat("lacks its chunk at byte ", offset));
  }
  if (data.empty() || data.size() > std::min(kMaxChunkBytes, info.Bytes() - offset) ||
      data.size() % ElementSize(info.dtype) != 0) {
    return refuse(Rejection::kInvalid,
                  absl::StrCat("cannot have a chunk of ", data.size(), " bytes at byte ", offset));
  }
  if (Crc32(data) != chunk->crc32()) return refuse(Rejection::kChecksum, "fails its checksum");
  // A frozen tensor enters no sum, and may be a mask of -inf.
  if (info.role != v1::TENSOR_ROLE_FROZEN && !AllFinite(info.dtype, data))
    return refuse(Rejection::kNonFinite, "holds NaN or infinity");
  return absl::OkStatus();
}

}  // namespace

absl::Status SendTensors(const Layout& layout, const ChunkSource& source, v1::TensorChunk& chunk,
                         const std::function<bool()>& send) {
  for (size_t tensor = 0; tensor < layout.size(); ++tensor) {
    const uint64_t bytes = layout[tensor].Bytes();
    for (uint64_t offset = 0; offset < bytes; offset += kChunkBytes) {
      chunk.set_tensor(tensor);
      chunk.set_offset(offset);
      chunk.mutable_data()->resize(std::min(kChunkBytes, bytes - offset));
      ASSIGN_OR_RETURN(const uint32_t crc, source(tensor, offset, *chunk.mutable_data()));
      chunk.set_crc32(crc);
      if (!send()) return absl::CancelledError("the tensor stream was closed early.");
    }
  }
  return absl::OkStatus();
}

ChunkSource FileSource(TensorReader& reader, const Layout& layout) {
  return [&](size_t tensor, uint64_t offset, std::span<char> out) -> absl::StatusOr<uint32_t> {
    const std::optional<size_t> stored = reader.Find(layout[tensor].name);
    if (!stored) return absl::InternalError("no stored tensor " + Quoted(layout[tensor].name));
    if (offset == 0) reader.Rewind(*stored);
    return reader.Read(*stored, out);
  };
}

std::string_view RejectionName(Rejection rejection) {
  return kRejectionNames[static_cast<size_t>(rejection)];
}

absl::Status Refusal(Rejection rejection, std::string_view message) {
  absl::StatusCode code = absl::StatusCode::kInvalidArgument;
  if (rejection == Rejection::kStale) code = absl::StatusCode::kAborted;
  if (rejection == Rejection::kTruncated || rejection == Rejection::kChecksum) {
    code = absl::StatusCode::kDataLoss;
  }
  absl::Status status(code, message);
  status.SetPayload(kRejectionKey, absl::Cord(RejectionName(rejection)));
  return status;
}

std::optional<Rejection> RejectionOf(const absl::Status& status) {
  const std::optional<absl::Cord> name = status.GetPayload(kRejectionKey);
  if (!name) return std::nullopt;
  return static_cast<Rejection>(std::ranges::find(kRejectionNames, std::string(*name)) -
                                kRejectionNames.begin());
}

absl::Status ReceiveTensors(const Layout& layout, const NextChunk& next, const ChunkSink& sink) {
  for (size_t tensor = 0; tensor < layout.size(); ++tensor) {
    for (uint64_t offset = 0; offset < layout[tensor].Bytes();) {
      const v1::TensorChunk* chunk = next();
      RETURN_IF_ERROR(CheckChunk(chunk, layout[tensor], tensor, offset));
      RETURN_IF_ERROR(sink(*chunk));
      offset += chunk->data().size();
    }
  }
  if (next() != nullptr) return Refusal(Rejection::kInvalid, "chunks follow the last tensor.");
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> ReceiveFile(const Layout& layout, const NextChunk& next,
                                     const Path& path) {
  ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(path, layout));
  RETURN_IF_ERROR(ReceiveTensors(layout, next, [&](const v1::TensorChunk& chunk) {
    return writer.Append(chunk.tensor(), chunk.data(), chunk.crc32());
  }));
  return writer.Finish();
}

}  // namespace regatta
