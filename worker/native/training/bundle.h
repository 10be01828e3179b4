#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "engine/hub/tensors.h"
#include "engine/mesh/tensor_source.h"
#include "worker/native/models/model.h"

namespace regatta {

// A state that is read a tensor at a time, so that it need never be in memory as a whole. It owns
// what it reads from, and serves one thread at a time.
struct Bundle {
  Layout layout;
  // Returns a tensor that is contiguous, is on the host, and must not be written to.
  std::function<absl::StatusOr<at::Tensor>(size_t tensor)> read;
};

// The bundle shares the state's tensors.
Bundle BundleOf(State state);
Bundle BundleOf(TensorReader reader);
Bundle BundleOf(HostTensors tensors);
// These two convert between a Bundle and the engine's TensorSource. Nothing is copied.
Bundle BundleOf(TensorSource source);
TensorSource TensorsOf(Bundle bundle);

// Gives the digest of the file, which is not synced.
absl::StatusOr<uint32_t> WriteState(const State& state, const Path& path);

inline ChunkSource SourceOf(Bundle bundle) { return ChunksOf(TensorsOf(std::move(bundle))); }

// For each tensor of `into`, the one of `from` with its name or one of its aliases. As with
// load_state_dict(strict=True), FailedPrecondition if one is missing, left over or of another
// shape.
absl::StatusOr<std::vector<size_t>> MatchTensors(const Bundle& from, const Layout& into);

// Copies the matching tensors. If any tensor fails to match, this changes nothing.
absl::Status LoadState(const Bundle& from, const State& into);

}  // namespace regatta
