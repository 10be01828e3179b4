#include "worker/native/trainer/transfers.h"

#include "common/base/status_macros.h"
#include "engine/mesh/recorder.h"
#include "worker/native/training/state.h"

namespace regatta {

absl::StatusOr<State> FetchState(HubSession& session) {
  State state;
  const auto take = [&](const Layout& layout, const NextChunk& next) {
    state = AllocateOnHost(layout);
    return ReceiveTensors(layout, next, SinkOf(state));
  };
  RETURN_IF_ERROR(session.Fetch(HubSession::Wanted::kModel, take));
  return state;
}

absl::StatusOr<Bundle> FetchBundle(HubSession& session, const Path& spool) {
  ASSIGN_OR_RETURN(TensorSource tensors, FetchTensors(session, spool));
  return BundleOf(std::move(tensors));
}

}  // namespace regatta
