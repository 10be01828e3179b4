#include "engine/mesh/recorder.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr absl::Duration kReportPeriod = absl::Milliseconds(200);
constexpr absl::Duration kReportTimeout = absl::Seconds(5);

}  // namespace

absl::StatusOr<TensorSource> FetchTensors(HubSession& session, const Path& spool) {
  TensorSource tensors;
  const auto take = [&](const Layout& layout, const NextChunk& next) -> absl::Status {
    tensors = {};
    if (spool.empty()) {
      ASSIGN_OR_RETURN(tensors, ReceiveAll(layout, next));
      return absl::OkStatus();
    }
    const ScratchPath scratch(spool);
    RETURN_IF_ERROR(ReceiveFile(layout, next, spool).status());
    ASSIGN_OR_RETURN(tensors, FromSpool(spool));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(session.Fetch(HubSession::Wanted::kModel, take));
  return tensors;
}

Recorder::Recorder(HubSession& session, Path spool)
    : stub_(session.stub()),
      session_(session),
      ref_(session.task().ref()),
      spool_(std::move(spool)),
      standing_{.stored_round = session.task().replicate().checkpoint().round()},
      thread_([this] { Run(); }) {}

Recorder::~Recorder() {
  canceller_.Cancel();
  {
    const Lock lock(mu_);
    due_.WakeOne();
  }
  thread_.join();
  if (!spool_.empty()) Discard(spool_);
}

absl::StatusOr<TensorSource> Recorder::Fetch() {
  ASSIGN_OR_RETURN(TensorSource tensors, FetchTensors(session_, spool_));
  if (const uint64_t round = session_.task().replicate().checkpoint().round(); round > 0)
    std::cerr << absl::StrCat("going on from the checkpoint of round ", round, "\n");
  return tensors;
}

std::shared_ptr<Recorder::Upload> Recorder::UploadOf(const v1::MeshProgress& progress) const {
  auto upload = std::make_shared<Upload>();
  *upload->first.mutable_ref() = ref_;
  *upload->first.mutable_progress() = progress;
  return upload;
}

void Recorder::Report(const v1::MeshProgress& progress) {
  const Lock lock(mu_);
  report_ = UploadOf(progress);
}

absl::Status Recorder::Amend(const internal::TrackerState& state) {
  const Lock lock(mu_);
  checkpoints_.push_back(UploadOf(state.progress()));
  due_.WakeOne();
  return absl::OkStatus();
}

absl::Status Recorder::Store(const internal::TrackerState& state, TensorSource tensors) {
  if (tensors.layout.empty()) {
    ASSIGN_OR_RETURN(tensors, FromSpool(spool_));
  }
  const std::shared_ptr<Upload> upload = UploadOf(state.progress());
  *upload->first.mutable_metrics() = state.lines();
  *upload->first.mutable_layout() = ToProto(tensors.layout);
  upload->tensors = std::move(tensors);
  const Lock lock(mu_);
  const uint64_t best = state.progress().best_eval().round();
  std::erase_if(checkpoints_, [&](const auto& earlier) {
    return earlier->first.has_layout() && earlier->first.progress().round() != best;
  });
  checkpoints_.push_back(upload);
  due_.WakeOne();
  return absl::OkStatus();
}

ArchiveStanding Recorder::standing() const {
  const Lock lock(mu_);
  ArchiveStanding standing = standing_;
  // A call that has stalled counts as failed, since a connection that carries tensors takes a
  // minute or more to be given up.
  standing.muted |= MonotonicNow() - moved_at_ > kReportTimeout;
  standing.offered_round = standing.stored_round;
  for (const auto& upload : checkpoints_)
    standing.offered_round = std::max(standing.offered_round, upload->first.progress().round());
  return standing;
}

bool Recorder::storing() const {
  const Lock lock(mu_);
  return !checkpoints_.empty();
}

void Recorder::NoteMovement() {
  const Lock lock(mu_);
  moved_at_ = MonotonicNow();
}

absl::Status Recorder::Send(const Upload& upload, v1::RecordResponse& response) {
  NoteMovement();
  Canceller::Call call(canceller_,
                       upload.tensors.layout.empty() ? kReportTimeout : kTransferTimeout);
  const auto writer = stub_.Record(call.context(), &response);
  if (v1::RecordRequest later; writer->Write(upload.first)) {
    // If the stream closes early, the coordinator's answer says why.
    SendTensors(upload.tensors.layout, ChunksOf(upload.tensors), *later.mutable_chunk(), [&] {
      NoteMovement();
      return writer->Write(later);
    }).IgnoreError();
  }
  writer->WritesDone();
  return FromGrpc(writer->Finish());
}

void Recorder::Run() {
  Backoff backoff(kRetryPause, absl::Seconds(1));
  for (bool failed = false; canceller_.Pause(failed ? backoff.Next() : absl::ZeroDuration());) {
    std::shared_ptr<const Upload> upload;
    {
      Lock lock(mu_);
      if (checkpoints_.empty() && !canceller_.cancelled()) lock.Wait(due_, kReportPeriod);
      upload = checkpoints_.empty() ? report_ : checkpoints_.front();
    }
    if (upload == nullptr) continue;
    v1::RecordResponse response;
    const absl::Status status = Send(*upload, response);
    failed = !status.ok();
    if (!failed) backoff.Reset();
    const Lock lock(mu_);
    moved_at_ = absl::InfiniteFuture();
    standing_.muted = failed;
    standing_.stored_round = std::max(standing_.stored_round, response.checkpoint_round());
    if (MayPass(status) || absl::IsDataLoss(status)) continue;
    if (failed && !absl::IsAborted(status)) {
      standing_.refusal = absl::InvalidArgumentError(
          absl::StrCat("the coordinator refused its checkpoint: ", status.message()));
    }
    std::erase(checkpoints_, upload);
    if (upload == report_) report_.reset();
  }
}

}  // namespace regatta
