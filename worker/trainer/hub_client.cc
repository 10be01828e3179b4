#include "worker/trainer/hub_client.h"

#include <iostream>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "worker/training/state.h"

namespace regatta {
namespace {

constexpr int kMaxDamagedTransfers = 3;
// Longer than an attempt to connect may take.
constexpr absl::Duration kLongTransfer = absl::Seconds(6);

}  // namespace

absl::Status HubClient::Retry(absl::Duration timeout,
                              const std::function<absl::Status(grpc::ClientContext&)>& attempt) {
  absl::Time give_up = absl::InfiniteFuture();
  int damaged = 0;
  int cut = 0;
  Backoff backoff(kRetryPause, absl::Seconds(1));
  do {
    tick_();
    const absl::Time start = MonotonicNow();
    absl::Status status = attempt(*Canceller::Call(canceller_, timeout).context());
    if (absl::IsDataLoss(status) ? ++damaged == kMaxDamagedTransfers : !MayPass(status)) {
      return status;
    }
    if (MonotonicNow() - start > kLongTransfer && !canceller_.cancelled() && ++cut > 1) {
      std::cerr << absl::StrCat("a transfer has been cut ", cut,
                                " times, and starts again: ", ExplainFailure(status), "\n");
    }
    give_up = std::min(give_up, MonotonicNow() + patience_);
    if (MonotonicNow() > give_up)
      return Prefixed("the trainer cannot reach the coordinator", status);
  } while (canceller_.Pause(backoff.Next()));
  return absl::AbortedError("the task was taken back.");
}

absl::Status HubClient::Receive(
    const std::function<absl::Status(const Layout&, const NextChunk&)>& take, bool module) {
  v1::FetchRequest request;
  request.set_module(module);
  *request.mutable_ref() = task_;
  return Retry(kTransferTimeout, [&](grpc::ClientContext& context) {
    const auto reader = stub_.Fetch(&context, request);
    v1::FetchResponse response;
    const auto next = [&] {
      tick_();
      return reader->Read(&response) ? &response.chunk() : nullptr;
    };
    const auto receive = [&]() -> absl::Status {
      if (!reader->Read(&response)) return absl::UnavailableError("the model did not arrive.");
      ASSIGN_OR_RETURN(const Layout layout, FromProto(response.layout()));
      return take(layout, next);
    };
    return FinishReading(context, *reader, receive());
  });
}

absl::StatusOr<State> HubClient::Fetch() {
  State state;
  RETURN_IF_ERROR(Receive([&](const Layout& layout, const NextChunk& next) {
    state = AllocateOnHost(layout);
    return ReceiveTensors(layout, next, SinkOf(state));
  }));
  return state;
}

absl::StatusOr<Bundle> HubClient::Fetch(const Path& spool) {
  if (spool.empty()) {
    ASSIGN_OR_RETURN(State state, Fetch());
    return BundleOf(std::move(state));
  }
  const ScratchPath scratch(spool);
  RETURN_IF_ERROR(Receive([&](const Layout& layout, const NextChunk& next) {
    return ReceiveFile(layout, next, spool).status();
  }));
  return TakeSpooled(spool);
}

absl::StatusOr<std::string> HubClient::FetchModule() {
  std::string bytes;
  const auto take = [&](const Layout& layout, const NextChunk& next) {
    bytes.clear();
    return ReceiveTensors(layout, next, [&](const v1::TensorChunk& chunk) {
      bytes += chunk.data();
      return absl::OkStatus();
    });
  };
  RETURN_IF_ERROR(Receive(take, /*module=*/true));
  return bytes;
}

absl::StatusOr<v1::LeaseResponse> HubClient::Lease(uint32_t sequence) {
  v1::LeaseRequest request;
  *request.mutable_ref() = task_;
  request.set_sequence(sequence);
  v1::LeaseResponse response;
  RETURN_IF_ERROR(Retry(kCallTimeout, [&](grpc::ClientContext& context) {
    return FromGrpc(stub_.Lease(&context, request, &response));
  }));
  return response;
}

absl::Status HubClient::Submit(v1::TaskResult result, const Bundle& tensors) {
  const Layout& layout = tensors.layout;
  v1::SubmitRequest first;
  *result.mutable_ref() = task_;
  *first.mutable_result() = std::move(result);
  if (!layout.empty()) *first.mutable_layout() = ToProto(layout);
  return Retry(kTransferTimeout, [&](grpc::ClientContext& context) {
    v1::SubmitResponse response;
    const auto writer = stub_.Submit(&context, &response);
    if (v1::SubmitRequest later; writer->Write(first)) {
      // If the stream closes early, the coordinator's answer says why.
      SendTensors(layout, SourceOf(tensors), *later.mutable_chunk(), [&] {
        tick_();
        return writer->Write(later);
      }).IgnoreError();
    }
    writer->WritesDone();
    return FromGrpc(writer->Finish());
  });
}

}  // namespace regatta
