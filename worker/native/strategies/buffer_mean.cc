#include "worker/native/strategies/buffer_mean.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>

#include "worker/native/training/state.h"

namespace regatta {
namespace {

at::Tensor Flatten(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> flat;
  flat.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) flat.push_back(tensor.reshape(-1));
  return at::cat(flat);
}

void Unflatten(const at::Tensor& flat, const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> parts;
  for (int64_t offset = 0; const at::Tensor& tensor : tensors) {
    parts.push_back(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
    offset += tensor.numel();
  }
  if (!parts.empty()) at::_foreach_copy_(tensors, parts);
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

void BufferMean::BeginReading() {
  for (Kind* kind : {&floating_, &integral_}) {
    if (!kind->live.empty()) kind->reading.emplace(Flatten(kind->live));
  }
}

at::Tensor BufferMean::Kind::Read(at::ScalarType type) {
  const std::optional<Readback> begun = std::exchange(reading, std::nullopt);
  return (begun ? begun->value() : Flatten(live).cpu()).to(type);
}

void BufferMean::Exchange(double own_weight, Group& group) {
  if (!floating_.live.empty()) {
    floating_.flat = floating_.Read(at::kDouble).mul_(own_weight);
    group.AllReduce(floating_.flat);
  }
  if (!integral_.live.empty()) {
    integral_.flat = integral_.Read(at::kLong);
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
  for (Kind* kind : {&floating_, &integral_}) {
    kind->reading.reset();
    if (kind->live.empty()) continue;
    // One copy from pinned memory, which a GPU takes without a wait.
    const at::Tensor& like = kind->live[0];
    const at::Tensor flat = Flatten(kind->committed);
    Unflatten(like.is_cpu()
                  ? flat
                  : flat.pin_memory().to(like.device(), flat.scalar_type(), /*non_blocking=*/true),
              kind->live);
  }
}

}  // namespace regatta
