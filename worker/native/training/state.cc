#include "worker/native/training/state.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <array>

#include "worker/native/cpu_kernels/relayout.h"

namespace regatta {
namespace {

// In the order of DType.
constexpr std::array kScalarTypes = {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16, at::kLong,
                                     at::kInt,    at::kShort, at::kChar, at::kByte,     at::kBool};

}  // namespace

Layout LayoutOf(const State& state) {
  Layout layout;
  for (const auto& [name, value, role, aliases] : state) {
    const auto* type = std::ranges::find(kScalarTypes, value.scalar_type());
    TORCH_CHECK(type != kScalarTypes.end(), name, " has a dtype that cannot be sent");
    layout.push_back({name,
                      static_cast<DType>(type - kScalarTypes.begin()),
                      {value.sizes().begin(), value.sizes().end()},
                      role,
                      aliases});
  }
  return layout;
}

State OnHost(const State& state) {
  State host = state;
  for (NamedTensor& tensor : host) tensor.value = LaidOut(tensor.value.detach().cpu());
  return host;
}

State CopyToHost(const State& state) {
  State host = AllocateOnHost(LayoutOf(state));
  CopyValues(state, host);
  return host;
}

State AllocateOnHost(const Layout& layout) {
  State host;
  for (const TensorInfo& info : layout) {
    const std::vector<int64_t> shape(info.shape.begin(), info.shape.end());
    host.push_back({info.name, at::empty(shape, kScalarTypes[static_cast<size_t>(info.dtype)]),
                    info.role, info.aliases});
  }
  return host;
}

NamedTensor TensorOver(const TensorInfo& info, const HostBytes& host) {
  const std::vector<int64_t> shape(info.shape.begin(), info.shape.end());
  return {info.name,
          at::from_blob(
              host.bytes.data(), shape, [owner = host.owner](void*) {},
              kScalarTypes[static_cast<size_t>(info.dtype)]),
          info.role, info.aliases};
}

std::span<char> BytesOf(const NamedTensor& tensor) {
  return {static_cast<char*>(tensor.value.data_ptr()), tensor.value.nbytes()};
}

TensorViews ViewOf(const State& host) {
  TensorViews views{LayoutOf(host), {}};
  for (const NamedTensor& tensor : host)
    views.values.emplace_back(BytesOf(tensor).data(), BytesOf(tensor).size());
  return views;
}

std::span<float> FloatsOf(const at::Tensor& tensor) {
  return {tensor.data_ptr<float>(), static_cast<size_t>(tensor.numel())};
}

ChunkSink SinkOf(const State& host) {
  return [&host](const v1::TensorChunk& chunk) {
    std::ranges::copy(chunk.data(), BytesOf(host[chunk.tensor()]).subspan(chunk.offset()).begin());
    return absl::OkStatus();
  };
}

State Joined(State first, const State& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool IsFinite(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !tensor.is_contiguous() || tensor.scalar_type() != at::kFloat) {
    return tensor.isfinite().all().item<bool>();
  }
  // One pass, where ATen makes several.
  return AllFinite(DType::kF32, {static_cast<const char*>(tensor.data_ptr()), tensor.nbytes()});
}

void CopyValues(const State& from, const State& into) {
  for (size_t i = 0; i < into.size(); ++i) CopyInto(into[i].value, from[i].value);
}

}  // namespace regatta
