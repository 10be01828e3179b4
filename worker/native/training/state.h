// Conversions between LibTorch's tensors and the bytes of files and streams.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "engine/hub/tensors.h"
#include "engine/mesh/tensor_source.h"
#include "worker/native/models/model.h"

namespace regatta {

Layout LayoutOf(const State& state);

// The state with every tensor contiguous and on the CPU. Tensors that already are so are shared,
// not copied.
State OnHost(const State& state);
// Like OnHost, but every tensor is copied.
State CopyToHost(const State& state);
// A contiguous state on the CPU, with uninitialised values.
State AllocateOnHost(const Layout& layout);

// A tensor that shares the bytes, and keeps them alive.
NamedTensor TensorOver(const TensorInfo& info, const HostBytes& host);

// The bytes of a tensor of a state on the host.
std::span<char> BytesOf(const NamedTensor& tensor);
// Views of all the tensors of a state on the host. The state must outlive the views.
TensorViews ViewOf(const State& host);
// The values of a contiguous float32 tensor on the host.
std::span<float> FloatsOf(const at::Tensor& tensor);
// A sink that writes chunks into `host`, which must outlive the sink.
ChunkSink SinkOf(const State& host);

State Joined(State first, const State& second);
bool IsFinite(const at::Tensor& tensor);

// The two states must have the same tensors in the same order.
void CopyValues(const State& from, const State& into);

}  // namespace regatta
