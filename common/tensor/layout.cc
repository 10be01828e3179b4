#include "common/tensor/layout.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr size_t kMaxDimensions = 16;
constexpr size_t kMaxNameBytes = 1024;
constexpr double kMaxBytes = 0x1p40;

absl::Status Problem(std::string_view name, std::string_view text) {
  return absl::InvalidArgumentError(absl::StrCat("tensor ", Quoted(name), " ", text, "."));
}

absl::Status ClaimName(const std::string& name, std::set<std::string_view>& taken) {
  if (name.empty() || name == "__metadata__" || name.size() > kMaxNameBytes ||
      Printable(name) != name) {
    return Problem(name, "has no valid name");
  }
  return taken.insert(name).second ? absl::OkStatus() : Problem(name, "appears twice");
}

}  // namespace

uint64_t TensorInfo::Elements() const {
  uint64_t elements = 1;
  for (const uint64_t size : shape) elements *= size;
  return elements;
}

std::string TensorInfo::Describe() const {
  return absl::StrCat(DTypeName(dtype), "[", absl::StrJoin(shape, ", "), "]");
}

absl::Status CheckLayout(const Layout& layout) {
  if (layout.empty() || layout.size() > kMaxTensors) {
    return absl::InvalidArgumentError(
        absl::StrCat("there are ", layout.size(), " tensors, not 1 to ", kMaxTensors, "."));
  }
  std::set<std::string_view> taken;
  double total = 0;  // Real arithmetic cannot wrap around.
  for (const TensorInfo& tensor : layout) {
    RETURN_IF_ERROR(ClaimName(tensor.name, taken));
    for (const std::string& alias : tensor.aliases) RETURN_IF_ERROR(ClaimName(alias, taken));
    if (tensor.shape.size() > kMaxDimensions)
      return Problem(tensor.name, "has too many dimensions");
    if (tensor.role == v1::TENSOR_ROLE_UNSPECIFIED || !v1::TensorRole_IsValid(tensor.role)) {
      return Problem(tensor.name, "has no valid role");
    }
    auto bytes = static_cast<double>(ElementSize(tensor.dtype));
    for (const uint64_t size : tensor.shape) {
      bytes *= static_cast<double>(std::max<uint64_t>(size, 1));
    }
    total += bytes;
    if (total > kMaxBytes) return Problem(tensor.name, "takes the model past the limit of 1 TiB");
  }
  return absl::OkStatus();
}

absl::Status CheckSameLayout(const Layout& expected, const Layout& actual) {
  const auto [want, got] = std::ranges::mismatch(expected, actual);
  if (want == expected.end()) {
    return got == actual.end() ? absl::OkStatus() : Problem(got->name, "is not part of the model");
  }
  if (got == actual.end() || got->name != want->name) {
    return Problem(want->name, "is missing or out of order");
  }
  if (got->Describe() != want->Describe()) {
    return Problem(want->name,
                   absl::StrCat("is ", got->Describe(), ", but must be ", want->Describe()));
  }
  return Problem(want->name, "has another role or other aliases than in the model");
}

absl::StatusOr<Layout> FromProto(const v1::TensorLayout& proto) {
  Layout layout;
  for (const v1::TensorInfo& tensor : proto.tensors()) {
    const std::optional<DType> dtype = ParseDType(tensor.dtype());
    if (!dtype)
      return Problem(tensor.name(), "has the unsupported dtype " + Quoted(tensor.dtype()));
    layout.push_back({.name = tensor.name(),
                      .dtype = *dtype,
                      .shape = {tensor.shape().begin(), tensor.shape().end()},
                      .role = tensor.role(),
                      .aliases = {tensor.aliases().begin(), tensor.aliases().end()}});
  }
  RETURN_IF_ERROR(CheckLayout(layout));
  return layout;
}

v1::TensorLayout ToProto(const Layout& layout) {
  v1::TensorLayout proto;
  for (const TensorInfo& tensor : layout) {
    v1::TensorInfo& info = *proto.add_tensors();
    info.set_name(tensor.name);
    info.set_dtype(DTypeName(tensor.dtype));
    info.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
    info.set_role(tensor.role);
    info.mutable_aliases()->Assign(tensor.aliases.begin(), tensor.aliases.end());
  }
  return proto;
}

uint64_t TotalBytes(const Layout& layout) {
  uint64_t bytes = 0;
  for (const TensorInfo& tensor : layout) bytes += tensor.Bytes();
  return bytes;
}

Layout Travelling(Layout layout) {
  std::erase_if(layout, [](const TensorInfo& t) { return !Travels(t); });
  return layout;
}

Layout Exported(Layout layout) {
  std::erase_if(layout, [](const TensorInfo& t) {
    return t.role == v1::TENSOR_ROLE_INNER_STATE || t.role == v1::TENSOR_ROLE_OUTER_STATE ||
           t.role == v1::TENSOR_ROLE_SHARD_STATE;
  });
  return layout;
}

}  // namespace regatta
