#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

#include "lighthouse/meshes.h"

namespace regatta {

// Encodes one mesh's responses. What replicas have in common is encoded once and shared, and a
// stream is not sent the same participants twice. Not thread-safe.
class ReplicaFeed {
 public:
  // What one stream has been told.
  struct Cursor {
    // The attempt's number, whether it is trained, the verdict's attempt, `expelled`, and `over`.
    std::optional<std::tuple<uint64_t, bool, uint64_t, bool, bool>> news;
    uint64_t members = 0;
  };

  // An encoded ReplicateResponse. Nothing if the stream has been told all of it already.
  std::optional<grpc::ByteBuffer> Next(const Mesh::Standing& standing,
                                       absl::Duration heartbeat_timeout, Cursor& cursor);
  // The response that says `unchanged`.
  static grpc::ByteBuffer Repeat();

 private:
  void Encode(const v1::Attempt& attempt);

  std::pair<uint64_t, bool> attempt_key_;
  // The encoded parts of a response. Each is a whole ReplicateResponse, since Protobuf merges
  // messages that follow one another.
  grpc::Slice attempt_;
  grpc::Slice members_;
  uint64_t members_version_ = 0;
  uint64_t verdict_key_ = 0;
  grpc::Slice verdict_;
};

}  // namespace regatta
