// Between LibTorch's tensors and the bytes of files and streams.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "engine/hub/tensors.h"
#include "engine/mesh/tensor_source.h"
#include "worker/native/models/model.h"

namespace regatta {

Layout LayoutOf(const State& state);

// Contiguous and on the CPU. It shares the tensors that already are.
State OnHost(const State& state);
// The same, sharing none.
State CopyToHost(const State& state);
// The same kind of state, with values yet to be written.
State AllocateOnHost(const Layout& layout);

// It shares the bytes, and keeps them alive.
NamedTensor TensorOver(const TensorInfo& info, const HostBytes& host);

// The bytes of a tensor of a state on the host.
std::span<char> BytesOf(const NamedTensor& tensor);
// Of a whole such state, which must outlive it.
TensorViews ViewOf(const State& host);
// Of a contiguous float32 tensor on the host.
std::span<float> FloatsOf(const at::Tensor& tensor);
// `host` must outlive it.
ChunkSink SinkOf(const State& host);

State Joined(State first, const State& second);
bool IsFinite(const at::Tensor& tensor);

// Between two states with the same tensors in the same order.
void CopyValues(const State& from, const State& into);

}  // namespace regatta
