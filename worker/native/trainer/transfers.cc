#include "worker/native/trainer/transfers.h"

#include "common/base/status_macros.h"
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
  if (spool.empty()) {
    ASSIGN_OR_RETURN(State state, FetchState(session));
    return BundleOf(std::move(state));
  }
  const ScratchPath scratch(spool);
  const auto take = [&](const Layout& layout, const NextChunk& next) {
    return ReceiveFile(layout, next, spool).status();
  };
  RETURN_IF_ERROR(session.Fetch(HubSession::Wanted::kModel, take));
  return TakeSpooled(spool);
}

}  // namespace regatta
