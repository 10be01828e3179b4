#include "worker/strategies/buffer_mean.h"

#include <ATen/ops/cat.h>
#include "worker/training/state.h"

namespace regatta {
namespace {

at::Tensor Flatten(const std::vector<at::Tensor>& tensors, at::ScalarType type) {
  std::vector<at::Tensor> flat;
  flat.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) flat.push_back(tensor.to(type).reshape(-1));
  return at::cat(flat).cpu();
}

void Unflatten(const at::Tensor& flat, const std::vector<at::Tensor>& tensors) {
  int64_t offset = 0;
  for (const at::Tensor& tensor : tensors) {
    tensor.copy_(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
    offset += tensor.numel();
  }
}

}  // namespace

State WithCopiedBuffers(State model) {
  for (NamedTensor& tensor : model) {
    if (tensor.role == v1::TENSOR_ROLE_BUFFER) tensor = CopyToHost({tensor})[0];
  }
  return model;
}

BufferMean::BufferMean(const State& live, const State& committed) {
  for (size_t i = 0; i < live.size(); ++i) {
    if (live[i].role != v1::TENSOR_ROLE_BUFFER) continue;
    Kind& kind = live[i].value.is_floating_point() ? floating_ : integral_;
    kind.live.push_back(live[i].value);
    kind.committed.push_back(committed[i].value);
  }
}

void BufferMean::Exchange(uint64_t own_samples, Group& group) {
  if (!floating_.live.empty()) {
    floating_.flat = Flatten(floating_.live, at::kDouble).mul_(static_cast<double>(own_samples));
    group.AllReduce(floating_.flat);
  }
  if (!integral_.live.empty()) {
    integral_.flat = Flatten(integral_.live, at::kLong);
    group.AllReduce(integral_.flat, Reduction::kMax);
  }
}

bool BufferMean::Finite() const {
  return floating_.live.empty() || floating_.flat.isfinite().all().item<bool>();
}

void BufferMean::Apply(uint64_t all_samples) {
  if (!floating_.live.empty()) floating_.flat.div_(static_cast<double>(all_samples));
  for (const Kind* kind : {&floating_, &integral_}) Unflatten(kind->flat, kind->committed);
  Rewind();
}

void BufferMean::Rewind() {
  for (const Kind* kind : {&floating_, &integral_}) {
    for (size_t i = 0; i < kind->live.size(); ++i) {
      kind->live[i].copy_(kind->committed[i], /*non_blocking=*/true);
    }
  }
}

}  // namespace regatta
