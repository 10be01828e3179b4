#include "engine/hub/session.h"

#include <cmath>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/agreement.h"
#include "common/job/privacy_budget.h"
#include "common/job/resolve.h"
#include "common/privacy/changes.h"
#include "common/results/job_upload.h"
#include "engine/site/policy.h"

namespace regatta {
namespace {

constexpr int kMaxDamagedTransfers = 3;
// Longer than an attempt to connect may take.
constexpr absl::Duration kLongTransfer = absl::Seconds(6);
// A call that is taken back after a longer wait may have been on a dead connection.
constexpr absl::Duration kLiveWait = absl::Seconds(1);

// A long rest is taken in slices, so that it does not look like a stall.
constexpr absl::Duration kRestSlice = absl::Milliseconds(200);

absl::Status RefusedBy(const std::string& rule) {
  return rule.empty() ? absl::OkStatus() : absl::PermissionDeniedError(rule);
}

}  // namespace

bool HubSession::Begin(absl::Duration limit) {
  std::optional<DaemonLink::Work> next = daemon_.Next(limit);
  if (!next) return false;
  const uint64_t generation_id = task().ref().generation_id();
  work_ = *std::move(next);
  if (upset_ || task().ref().generation_id() != generation_id)
    stub_ = v1::HubService::NewStub(Dial(daemon_.config().coordinator(), Traffic::kTensors));
  upset_ = false;
  busy_ = true;
  const absl::Status screened = Screen();
  if (screened.ok()) return busy_;
  if (busy_ && !absl::IsAborted(screened)) {
    v1::TaskFailure failure;
    failure.set_error(screened.message());
    failure.set_refused(absl::IsPermissionDenied(screened));
    failure.set_permanent(absl::IsFailedPrecondition(screened));
    Fail(failure, /*fatal=*/false);
  }
  return busy_ = false;
}

absl::Status HubSession::Screen() {
  if (daemon_.config().has_policy()) RETURN_IF_ERROR(ApplyPolicy());
  // A process serves one job.
  if (plan_ == nullptr) plan_ = std::make_unique<Plan>(job());
  if (!job().has_privacy()) return absl::OkStatus();
  if (task().has_replicate() || task().has_score())
    return absl::FailedPreconditionError("a private job has no such task.");
  if ((task().has_train() || task().has_describe()) && job().privacy().has_differential())
    return ApplyBudgets();
  if (!task().has_sum()) return absl::OkStatus();
  Enter("sending");
  ASSIGN_OR_RETURN(const PrivateWork::Outgoing outgoing, private_work_.TakeStep(assignment()));
  return Send(outgoing);
}

absl::Status HubSession::ApplyPolicy() {
  // The rules hold only for a job that passes the checks which its coordinator should have made.
  if (const absl::Status valid = ResolveJob(*work_.assignment.mutable_job()); !valid.ok())
    return RefusedBy(absl::StrCat("the job is not valid here: ", valid.message()));
  const auto is_there = [&](const Path& path) {
    return Exists(daemon_.config().data_dir() / path);
  };
  RETURN_IF_ERROR(RefusedBy(RuleAgainst(daemon_.config().policy(), assignment(), is_there)));
  if (!logged_) {
    std::string digest;
    if (HasJobFiles(job())) {
      ASSIGN_OR_RETURN(const HostTensors files, FetchFiles());
      digest = DigestOfCode(job(), files.layout, files.values);
    }
    RETURN_IF_ERROR(log_.Accepted(assignment(), digest));
    logged_ = true;
  }
  return task().has_replicate() ? log_.JoinsMesh(assignment()) : absl::OkStatus();
}

absl::Status HubSession::ApplyBudgets() {
  ASSIGN_OR_RETURN(const SiteLedger::Spending after, private_work_.SpendingAfter(assignment()));
  const v1::SitePolicy& policy = daemon_.config().policy();
  const absl::Status allowed = RefusedBy(RuleAgainstCost(policy, after.total_cost));
  // A site that cannot afford a job's first round does not begin the job. A site that has trained
  // in the job already may be needed only for the job's end.
  if (task().has_describe()) return after.rounds == 1 ? allowed : absl::OkStatus();
  if (AffordsRounds(job(), after.rounds)) {
    RETURN_IF_ERROR(allowed);
    const auto& cap = policy.privacy().differential();
    return log_.Spends(assignment(),
                       EpsilonOf(after.total_cost, cap.has_delta() ? cap.delta() : kDefaultDelta));
  }
  // The coordinator has counted fewer rounds, as after a backup was restored.
  PrivateWork::Outgoing declined;
  declined.result.set_private_rounds(after.rounds - 1);
  declined.result.set_out_of_budget(true);
  return Send(declined);
}

absl::Status HubSession::CheckData(const v1::DataSummary& own) {
  RETURN_IF_ERROR(CheckAgreement(job(), assignment().data(), own));
  if (!HidesData(job())) return CheckSameData(assignment().fingerprint(), own.fingerprint());
  ASSIGN_OR_RETURN(const uint32_t shown,
                   private_work_.Disguise(assignment().job_id(), own.fingerprint()));
  return CheckSameData(assignment().fingerprint(), shown, /*disguised=*/true);
}

void HubSession::Enter(std::string_view phase) {
  phase_ = phase;
  Tick(0);
}

void HubSession::Tick(std::optional<double> progress) {
  ticked_ = MonotonicNow();
  progress_ = progress.value_or(progress_);
  // The progress is rounded, since the size of its increments would tell how many rows the site
  // has.
  daemon_.Tick(phase_, HidesData(job()) ? std::floor(4 * progress_) / 4 : progress_);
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
  request.set_shard_state(wanted == Wanted::kShardState);
  return Download(request, take);
}

absl::StatusOr<HostTensors> HubSession::FetchFiles() {
  v1::FetchRequest request;
  request.set_module(true);
  HostTensors files;
  RETURN_IF_ERROR(Download(request, std::bind_front(&HostTensors::Receive, &files)));
  if (const internal::TrainerConfig& config = daemon_.config(); config.has_policy()) {
    RETURN_IF_ERROR(RefusedBy(
        RuleAgainstCode(config.policy(), DigestOfCode(job(), files.layout, files.values))));
  }
  return files;
}

absl::Status HubSession::Download(v1::FetchRequest request, const Receiver& take) {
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
                                const ChunkSource& source, const TensorViews& global) {
  if (!job().has_privacy()) return Send(std::move(result), layout, source);
  std::optional<SiteChanges> changes;
  if (task().has_train()) {
    if (!layout.empty()) RETURN_IF_ERROR(CheckSameLayout(global.layout, layout));
    ASSIGN_OR_RETURN(changes, SiteChanges::Measure(job(), global.layout, global.values,
                                                   layout.empty() ? nullptr : source));
    if (!changes->withheld().empty() && !std::exchange(told_of_buffer_, true)) {
      daemon_.Note({absl::StrCat("under differential privacy, buffers such as ",
                                 Quoted(changes->withheld()), " keep their starting values")});
    }
  }
  ASSIGN_OR_RETURN(const PrivateWork::Outgoing outgoing,
                   private_work_.Conceal(assignment(), result, std::move(changes)));
  return task().has_train() ? Send(outgoing) : Send(outgoing.result, layout, source);
}

absl::Status HubSession::Send(const PrivateWork::Outgoing& outgoing) {
  if (!outgoing.changes) return Send(outgoing.result, {}, nullptr);
  const std::span<const uint32_t> words = *outgoing.changes;
  const TensorViews tensors{LayoutOfChanges(words.size()),
                            {{reinterpret_cast<const char*>(words.data()), words.size_bytes()}}};
  return Send(outgoing.result, tensors.layout, tensors.Source());
}

absl::Status HubSession::Send(v1::TaskResult result, const Layout& layout,
                              const ChunkSource& source) {
  RETURN_IF_ERROR(log_.Sent(assignment(), result, layout));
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
  // The failure may be that the log cannot be written.
  (failure.refused() ? log_.Refused(assignment(), failure.error())
                     : log_.Failed(assignment(), failure.error()))
      .IgnoreError();
  busy_ = false;
  upset_ = true;
  daemon_.Fail(failure, fatal);
}

}  // namespace regatta
