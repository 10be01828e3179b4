#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/dtype.h"
#include "regatta/v1/tensor.pb.h"

namespace regatta {

inline constexpr size_t kMaxTensors = 1 << 16;

// One tensor, without its values.
struct TensorInfo {
  std::string name;
  DType dtype = DType::kF32;
  std::vector<uint64_t> shape;
  v1::TensorRole role = v1::TENSOR_ROLE_PARAMETER;
  std::vector<std::string> aliases = {};

  uint64_t Elements() const;
  uint64_t Bytes() const { return Elements() * ElementSize(dtype); }
  // "F32[32, 1, 3, 3]".
  std::string Describe() const;
  bool operator==(const TensorInfo&) const = default;
};

// Only these are compressed, and stepped by an outer optimiser.
inline bool IsFloatingParameter(const TensorInfo& tensor) {
  return tensor.role == v1::TENSOR_ROLE_PARAMETER && IsFloating(tensor.dtype);
}

using Layout = std::vector<TensorInfo>;

// InvalidArgument unless names are unique and the sizes are within the limits in tensor.proto.
// Every layout from a file or the network passes here before its sizes are used.
absl::Status CheckLayout(const Layout& layout);

// InvalidArgument, naming the first difference, unless the two are equal.
absl::Status CheckSameLayout(const Layout& expected, const Layout& actual);

absl::StatusOr<Layout> FromProto(const v1::TensorLayout& proto);
v1::TensorLayout ToProto(const Layout& layout);

uint64_t TotalBytes(const Layout& layout);

// The tensors of a hub job's model that pass between workers and the coordinator.
inline bool Travels(const TensorInfo& tensor) {
  return tensor.role != v1::TENSOR_ROLE_OUTER_STATE && tensor.role != v1::TENSOR_ROLE_FROZEN &&
         tensor.role != v1::TENSOR_ROLE_SHARD_STATE;
}
Layout Travelling(Layout layout);
// The model's state dict.
Layout Exported(Layout layout);

}  // namespace regatta
