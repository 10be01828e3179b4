#include "protos/request_limits.h"

#include <string_view>

#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"

namespace regatta {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::internal::WireFormatLite;

// A smaller request cannot take much memory.
constexpr size_t kAlwaysHarmlessBytes = 64 << 10;
constexpr int kMaxNesting = 64;

// The limits leave room for a layout with the most tensors allowed. A worker's request also has
// room for the most metrics or categories.
size_t MostFields(std::string_view request) {
  if (request == "SubmitRequest" || request == "RecordRequest") return 2'000'000;
  return request == "SubmitJobRequest" ? 1'000'000 : 100'000;
}

// Walks through a message without keeping any of it.
class FieldCounter {
 public:
  FieldCounter(google::protobuf::io::CodedInputStream& input, size_t most)
      : input_(input), most_(most) {}

  // Empty if the message is within the limits.
  std::string Excess(const Descriptor& type, int depth) {
    while (const uint32_t tag = input_.ReadTag()) {
      if (++fields_ > most_) return absl::StrCat("a request may have at most ", most_, " values.");
      const auto* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
      const WireFormatLite::WireType wire = WireFormatLite::GetTagWireType(tag);
      if (wire == WireFormatLite::WIRETYPE_START_GROUP || depth > kMaxNesting) return kMalformed;
      if (wire != WireFormatLite::WIRETYPE_LENGTH_DELIMITED || field == nullptr) {
        if (!WireFormatLite::SkipField(&input_, tag)) return kMalformed;
      } else if (std::string excess = ExcessOf(*field, depth); !excess.empty()) {
        return excess;
      }
    }
    return fields_ > most_ ? absl::StrCat("a request may have at most ", most_, " values.") : "";
  }

 private:
  static constexpr const char* kMalformed = "the request is malformed.";

  std::string ExcessOf(const google::protobuf::FieldDescriptor& field, int depth) {
    int bytes = 0;
    if (!input_.ReadVarintSizeAsInt(&bytes)) return kMalformed;
    const Descriptor* inner = field.message_type();
    // A packed number takes at most eight bytes of memory, about a tenth of what any other value
    // takes. So it counts as only a fraction of a field.
    if (field.is_packable()) fields_ += bytes / 16;
    if (inner == nullptr) return input_.Skip(bytes) ? "" : kMalformed;
    if (inner->name() == "JobSpec") job_bytes_ += bytes;
    if (job_bytes_ > kMaxJobBytes) return "a job may have at most 1 MiB.";
    const auto limit = input_.PushLimit(bytes);
    std::string excess = Excess(*inner, depth + 1);
    input_.PopLimit(limit);
    return excess;
  }

  google::protobuf::io::CodedInputStream& input_;
  size_t most_;
  size_t fields_ = 0;
  size_t job_bytes_ = 0;
};

}  // namespace

grpc::Status CheckRequestSize(grpc::ByteBuffer& bytes, const Descriptor& type) {
  if (bytes.Length() <= kAlwaysHarmlessBytes || !type.name().ends_with("Request"))
    return grpc::Status::OK;
  grpc::ProtoBufferReader reader(&bytes);
  google::protobuf::io::CodedInputStream input(&reader);
  const std::string excess = FieldCounter(input, MostFields(type.name())).Excess(type, 0);
  return excess.empty() ? grpc::Status::OK
                        : grpc::Status(grpc::StatusCode::INVALID_ARGUMENT, excess);
}

}  // namespace regatta
