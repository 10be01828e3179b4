// The tensor streams of tensor.proto, apart from the RPC that carries them.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include <array>
#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/tensor/layout.h"
#include "common/tensor/tensor_file.h"
#include "regatta/v1/tensor.pb.h"

namespace regatta {

// Fills `out` with the bytes of a tensor from `offset` on, and gives their CRC-32.
using ChunkSource =
    std::function<absl::StatusOr<uint32_t>(size_t tensor, uint64_t offset, std::span<char> out)>;

// Fills `chunk` with each chunk in turn and calls `send`, whose false means that the peer has
// stopped listening (Cancelled). `chunk` is meant to be part of the message that `send` writes.
absl::Status SendTensors(const Layout& layout, const ChunkSource& source, v1::TensorChunk& chunk,
                         const std::function<bool()>& send);

// Reads `layout`, all or part of the file's, from `reader`. Both must outlive the result.
ChunkSource FileSource(TensorReader& reader, const Layout& layout);

// Why a stream, or the update in it, was refused.
enum class Rejection { kNonFinite, kLayout, kStale, kRepeated, kTruncated, kChecksum, kInvalid };
// In the order of Rejection.
inline constexpr std::array<std::string_view, 7> kRejectionNames = {
    "non_finite", "layout", "stale", "repeated", "truncated", "checksum", "invalid"};

// The label in metrics and in the job's status: "non_finite".
std::string_view RejectionName(Rejection rejection);
// DataLoss for what a retry may mend, Aborted for kStale, else InvalidArgument.
absl::Status Refusal(Rejection rejection, std::string_view message);
// What a status from Refusal was made with.
std::optional<Rejection> RejectionOf(const absl::Status& status);

// The next chunk, valid until the next call; null at the end of the stream.
using NextChunk = std::function<const v1::TensorChunk*()>;
using ChunkSink = std::function<absl::Status(const v1::TensorChunk&)>;

// Passes chunks to `sink` while they are in order, intact and finite. It succeeds only if the
// stream held exactly `layout`. A fault of the stream is a Refusal.
absl::Status ReceiveTensors(const Layout& layout, const NextChunk& next, const ChunkSink& sink);

// Like ReceiveTensors, but into a new safetensors file. Gives the file's digest.
absl::StatusOr<uint32_t> ReceiveFile(const Layout& layout, const NextChunk& next, const Path& path);

}  // namespace regatta
