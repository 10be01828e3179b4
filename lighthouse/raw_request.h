#pragma once

#include <grpcpp/impl/proto_utils.h>

#include "absl/status/status.h"

namespace regatta {

// Parses a request for a raw gRPC method. A method that sends responses which are encoded
// beforehand gets its requests as bytes too.
template <typename Request>
absl::Status ParseRequest(grpc::ByteBuffer bytes, Request& request) {
  if (grpc::SerializationTraits<Request>::Deserialize(&bytes, &request).ok())
    return absl::OkStatus();
  return absl::InvalidArgumentError("the request is malformed.");
}

}  // namespace regatta
