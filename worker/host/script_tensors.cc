#include "worker/host/script_tensors.h"

#include "common/base/status_macros.h"

namespace regatta {
namespace {

absl::StatusOr<internal::Done> AskToSave(ScriptLink& link, StateParts parts, bool discard) {
  internal::Request request;
  internal::Save& save = *request.mutable_save();
  save.set_model(parts.model);
  save.set_frozen(parts.frozen);
  save.set_inner(parts.inner);
  save.set_discard(discard);
  return link.Ask(std::move(request));
}

}  // namespace

absl::StatusOr<TensorSource> ListState(ScriptLink& link, StateParts parts) {
  ASSIGN_OR_RETURN(const internal::Done listed, AskToSave(link, parts, /*discard=*/false));
  if (listed.layout().tensors().empty()) return TensorSource();
  ASSIGN_OR_RETURN(const Layout layout, FromProto(listed.layout()));
  return TensorSource{layout, [&link, layout](size_t tensor) -> absl::StatusOr<HostBytes> {
                        internal::Request request;
                        request.set_give(tensor);
                        RETURN_IF_ERROR(link.Ask(std::move(request)).status());
                        HostBytes value = HostBytes::Allocate(layout[tensor].Bytes());
                        RETURN_IF_ERROR(link.ReadReply(value.bytes));
                        return value;
                      }};
}

absl::Status LendShards(ScriptLink& link, StateParts parts) {
  return AskToSave(link, parts, /*discard=*/true).status();
}

absl::Status LoadState(ScriptLink& link, const TensorSource& tensors, internal::Load how) {
  internal::Request request;
  *how.mutable_layout() = ToProto(tensors.layout);
  *request.mutable_load() = std::move(how);
  HostBytes value;
  const auto nested =
      [&](const internal::Call& call) -> absl::StatusOr<std::optional<ScriptLink::Reply>> {
    if (!call.has_tensor() || call.tensor() >= tensors.layout.size()) return std::nullopt;
    value = {};
    ASSIGN_OR_RETURN(value, tensors.read(call.tensor()));
    return ScriptLink::Reply{{}, {value.view()}};
  };
  return link.Ask(std::move(request), nested).status();
}

}  // namespace regatta
