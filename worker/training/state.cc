#include "worker/training/state.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"

namespace regatta {
namespace {

// In the order of DType.
constexpr std::array kScalarTypes = {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16, at::kLong,
                                     at::kInt,    at::kShort, at::kChar, at::kByte,     at::kBool};

std::string ShapeOf(const at::Tensor& tensor) {
  return absl::StrCat("[", absl::StrJoin(tensor.sizes(), ", "), "]");
}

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
  for (NamedTensor& tensor : host) tensor.value = tensor.value.detach().cpu().contiguous();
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

std::span<char> BytesOf(const NamedTensor& tensor) {
  return {static_cast<char*>(tensor.value.data_ptr()), tensor.value.nbytes()};
}

std::span<float> FloatsOf(const at::Tensor& tensor) {
  return {tensor.data_ptr<float>(), static_cast<size_t>(tensor.numel())};
}

ChunkSource SourceOf(const State& host) {
  return [&host](size_t tensor, uint64_t offset, std::span<char> out) {
    std::ranges::copy(BytesOf(host[tensor]).subspan(offset, out.size()), out.begin());
    return Crc32({out.data(), out.size()});
  };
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
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < into.size(); ++i) into[i].value.copy_(from[i].value);
}

absl::Status LoadState(const State& from, const State& into) {
  std::map<std::string_view, at::Tensor> given;
  for (const NamedTensor& tensor : from) given[tensor.name] = tensor.value;
  std::vector<at::Tensor> sources;
  for (const NamedTensor& tensor : into) {
    auto found = given.extract(tensor.name);
    if (found.empty()) {
      return absl::FailedPreconditionError(
          absl::StrCat("it lacks the tensor ", Quoted(tensor.name), "."));
    }
    if (found.mapped().sizes() != tensor.value.sizes()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "its tensor ", Quoted(tensor.name), " has the shape ", ShapeOf(found.mapped()),
          ", but the model's has ", ShapeOf(tensor.value), "."));
    }
    sources.push_back(std::move(found.mapped()));
  }
  if (!given.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("its tensor ", Quoted(given.begin()->first), " is not part of the model."));
  }
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < into.size(); ++i) into[i].value.copy_(sources[i]);
  return absl::OkStatus();
}

}  // namespace regatta
