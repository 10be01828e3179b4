#pragma once

#include <grpcpp/impl/proto_utils.h>

#include "absl/log/absl_check.h"
#include "lighthouse/replica_feed.h"

namespace regatta {

// What a stream that had been told nothing would be sent.
inline v1::ReplicateResponse ResponseTo(const Meshes& meshes, const Meshes::Stream& stream,
                                        absl::Duration heartbeat_timeout) {
  ReplicaFeed::Cursor fresh;
  grpc::ByteBuffer bytes = ReplicaFeed()
                               .Next(meshes.StandingOf(stream), heartbeat_timeout, fresh)
                               .value_or(grpc::ByteBuffer());
  v1::ReplicateResponse response;
  ABSL_CHECK(grpc::SerializationTraits<v1::ReplicateResponse>::Deserialize(&bytes, &response).ok());
  return response;
}

}  // namespace regatta
