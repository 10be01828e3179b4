#include "engine/hub/session.h"

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr int kMaxDamagedTransfers = 3;
// Longer than an attempt to connect may take.
constexpr absl::Duration kLongTransfer = absl::Seconds(6);
// A call that is taken back after a longer wait may have been on a dead connection.
constexpr absl::Duration kLiveWait = absl::Seconds(1);

// A long rest is taken in slices, so that it does not look like a stall.
constexpr absl::Duration kRestSlice = absl::Milliseconds(200);

}  // namespace

bool HubSession::Begin(absl::Duration limit) {
  std::optional<DaemonLink::Work> next = daemon_.Next(limit);
  if (!next) return false;
  const uint64_t generation_id = task().ref().generation_id();
  work_ = *std::move(next);
  // A process serves one job.
  if (plan_ == nullptr) plan_ = std::make_unique<Plan>(job());
  if (upset_ || task().ref().generation_id() != generation_id)
    stub_ = v1::HubService::NewStub(Dial(daemon_.config().coordinator(), Traffic::kTensors));
  upset_ = false;
  busy_ = true;
  return true;
}

void HubSession::Enter(std::string_view phase) {
  phase_ = phase;
  Tick(0);
}

void HubSession::Tick(std::optional<double> progress) {
  ticked_ = MonotonicNow();
  daemon_.Tick(phase_, progress_ = progress.value_or(progress_));
}

absl::Status HubSession::Rest(absl::Duration rest, std::optional<double> progress) {
  const Canceller& canceller = *work_.canceller;
  Tick(progress);
  for (; rest > absl::ZeroDuration() && canceller.Pause(std::min(rest, kRestSlice));
       rest -= kRestSlice) {
    Tick();
  }
  return canceller.cancelled() ? absl::AbortedError("the task was taken back.") : absl::OkStatus();
}

absl::Status HubSession::Retry(absl::Duration timeout,
                               const std::function<absl::Status(grpc::ClientContext&)>& attempt) {
  Canceller& canceller = *work_.canceller;
  absl::Time give_up = absl::InfiniteFuture();
  int damaged = 0;
  int cut = 0;
  Backoff backoff(kRetryPause, absl::Seconds(1));
  do {
    Tick();
    const absl::Time start = MonotonicNow();
    absl::Status status = attempt(*Canceller::Call(canceller, timeout).context());
    // A result can be accepted, and the next task given, before the answer to it arrives.
    upset_ |= !status.ok() && MonotonicNow() - ticked_ >= kLiveWait;
    busy_ &= !absl::IsAborted(status);
    if (absl::IsDataLoss(status) ? ++damaged == kMaxDamagedTransfers : !MayPass(status)) {
      return status;
    }
    if (MonotonicNow() - start > kLongTransfer && !canceller.cancelled() && ++cut > 1) {
      daemon_.Note({absl::StrCat("a transfer has been cut ", cut,
                                 " times, and starts again: ", ExplainFailure(status))});
    }
    give_up = std::min(give_up, MonotonicNow() + FromProto(job().timeouts().stall()));
    if (MonotonicNow() > give_up)
      return Prefixed("the trainer cannot reach the coordinator", status);
  } while (canceller.Pause(backoff.Next()));
  return absl::AbortedError("the task was taken back.");
}

absl::Status HubSession::Fetch(Wanted wanted, const Receiver& take) {
  v1::FetchRequest request;
  request.set_module(wanted == Wanted::kFiles);
  request.set_shard_state(wanted == Wanted::kShardState);
  *request.mutable_ref() = task().ref();
  return Retry(kTransferTimeout, [&](grpc::ClientContext& context) {
    const auto reader = stub_->Fetch(&context, request);
    v1::FetchResponse response;
    const auto next = [&] {
      Tick();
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

absl::StatusOr<std::optional<PlannedBatch>> HubSession::NextBatch(Round& round) {
  if (const std::optional<uint32_t> sequence = round.WantedLease()) {
    v1::LeaseRequest request;
    *request.mutable_ref() = task().ref();
    request.set_sequence(*sequence);
    v1::LeaseResponse response;
    RETURN_IF_ERROR(Retry(kCallTimeout, [&](grpc::ClientContext& context) {
      return FromGrpc(stub_->Lease(&context, request, &response));
    }));
    round.OnLease(response);
  }
  return round.Next();
}

absl::Status HubSession::Commit(v1::TaskResult result, const Layout& layout,
                                const ChunkSource& source) {
  v1::SubmitRequest first;
  *result.mutable_ref() = task().ref();
  *first.mutable_result() = std::move(result);
  if (!layout.empty()) *first.mutable_layout() = ToProto(layout);
  absl::Status status = Retry(kTransferTimeout, [&](grpc::ClientContext& context) {
    v1::SubmitResponse response;
    const auto writer = stub_->Submit(&context, &response);
    absl::Status read;
    if (v1::SubmitRequest later; writer->Write(first)) {
      read = SendTensors(layout, source, *later.mutable_chunk(), [&] {
        Tick();
        return writer->Write(later);
      });
    }
    writer->WritesDone();
    const absl::Status answer = FromGrpc(writer->Finish());
    // If the stream closes early, the coordinator's answer says why.
    return read.ok() || absl::IsCancelled(read) ? answer : read;
  });
  busy_ &= !status.ok();
  return status;
}

void HubSession::Fail(v1::TaskFailure failure, bool fatal) {
  *failure.mutable_ref() = task().ref();
  failure.set_error(Printable(failure.error()));
  busy_ = false;
  upset_ = true;
  daemon_.Fail(failure, fatal);
}

}  // namespace regatta
