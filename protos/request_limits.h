// Every service's generated header includes this, so that gRPC measures each request before it
// parses one. Two bytes on the wire can take a hundred in memory, so a limit on a message's bytes
// alone would let one call take gigabytes.
#pragma once

#include <grpcpp/impl/proto_utils.h>

#include <concepts>

#include "google/protobuf/message.h"

namespace regatta {

// The size limit of a job, in a file or as a message.
inline constexpr size_t kMaxJobBytes = 1 << 20;

// INVALID_ARGUMENT if `bytes` are a request with too many fields, or with too large a job.
// Responses pass.
grpc::Status CheckRequestSize(grpc::ByteBuffer& bytes, const google::protobuf::Descriptor& type);

}  // namespace regatta
// NOLINTBEGIN(modernize-type-traits)
// This specialisation is more constrained than gRPC's own, and so takes its place. For that, its
// template arguments must be spelt exactly like gRPC's.
template <class T>
  requires std::derived_from<T, google::protobuf::Message>
class grpc::SerializationTraits<
    T, typename std::enable_if<std::is_base_of<grpc::protobuf::MessageLite, T>::value>::type> {
 public:
  static Status Serialize(const protobuf::MessageLite& message, ByteBuffer* bytes, bool* own) {
    return GenericSerialize<ProtoBufferWriter, T>(message, bytes, own);
  }

  static Status Deserialize(ByteBuffer* bytes, protobuf::MessageLite* message) {
    if (bytes != nullptr) {
      if (Status size = regatta::CheckRequestSize(*bytes, *T::descriptor()); !size.ok()) {
        bytes->Clear();
        return size;
      }
    }
    return GenericDeserialize<ProtoBufferReader, T>(bytes, message);
  }
};
// NOLINTEND(modernize-type-traits)
