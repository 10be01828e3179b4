#include "coordinator/cli/coordinator_client.h"

#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/job_file.h"
#include "common/job/resolve.h"
#include "common/job/traits.h"
#include "common/results/given_adapter.h"
#include "common/results/given_weights.h"
#include "common/results/preprocess_file.h"
#include "common/tensor/stream.h"

namespace regatta {
namespace {

constexpr absl::Duration kCallPatience = absl::Seconds(3);
constexpr absl::Duration kWatchPatience = absl::Minutes(10);

// Reads the whole file, so that a NaN is found before anything starts.
absl::Status CheckValues(TensorReader& reader) {
  const Layout& layout = reader.layout();
  v1::TensorChunk chunk;
  absl::Status read = SendTensors(layout, FileSource(reader, layout), chunk, [&] {
    return AllFinite(layout[chunk.tensor()].dtype, chunk.data());
  });
  if (read.ok()) return read;
  return absl::InvalidArgumentError(
      absl::IsCancelled(read)
          ? absl::StrCat("tensor ", Quoted(layout[chunk.tensor()].name), " holds NaN or infinity.")
          : read.message());
}

}  // namespace

absl::StatusOr<Submission> LoadSubmission(const Path& job_file,
                                          const std::vector<std::string>& overrides,
                                          const AdjustJob& adjust) {
  Submission submission;
  ASSIGN_OR_RETURN(submission.spec, LoadJobFile(job_file, overrides, adjust));
  RETURN_IF_ERROR(Prefixed(job_file.string(), CheckAggregator(Plan(submission.spec))));
  ASSIGN_OR_RETURN(submission.files, ReadJobFiles(submission.spec, job_file.parent_path()));
  if (!submission.spec.model().has_init_from() || StartsFromJob(submission.spec)) return submission;
  ASSIGN_OR_RETURN(const Path weights, FindGivenWeights(submission.spec, job_file.parent_path()));
  if (!IsScript(submission.spec)) {
    ASSIGN_OR_RETURN(submission.init_preprocess, PreprocessBeside(weights));
  }
  absl::StatusOr<TensorReader> reader = TensorReader::OpenGiven(weights);
  RETURN_IF_ERROR(Prefixed(job_file.string() + ": model.init_from",
                           reader.ok() ? CheckValues(*reader) : reader.status()));
  RETURN_IF_ERROR(Prefixed("model.init_from", CheckGivenAdapter(submission.spec, *reader)));
  submission.init = *std::move(reader);
  return submission;
}

CoordinatorClient::CoordinatorClient(const std::string& address)
    : address_(address),
      stub_(v1::CoordinatorService::NewStub(Dial(address))),
      tensor_stub_(v1::CoordinatorService::NewStub(Dial(address, Traffic::kTensors))) {}

absl::Status CoordinatorClient::Retry(const std::function<absl::Status()>& attempt) const {
  absl::Status status = attempt();
  // A transfer may have taken long before it was cut, so the patience begins here.
  const absl::Time give_up = MonotonicNow() + kCallPatience;
  for (Backoff backoff(kRetryPause, absl::Seconds(1));
       IsConnectionError(status) && MonotonicNow() < give_up;) {
    absl::SleepFor(backoff.Next());
    status = attempt();
  }
  if (!IsConnectionError(status)) return status;
  if (const std::string why = ExplainFailure(status); why != status.message()) {
    return absl::UnavailableError(
        absl::StrCat("cannot connect to the coordinator at ", address_, ". ", why));
  }
  return absl::UnavailableError(absl::StrCat(
      "no coordinator answers at ", address_, ". Start one with `coordinator serve`, or name it ",
      "with --coordinator or REGATTA_COORDINATOR. (", status.message(), ")"));
}

absl::StatusOr<std::string> CoordinatorClient::Submit(Submission& submission,
                                                      const std::string& request_id) const {
  Layout layout = submission.init ? submission.init->layout() : Layout();
  const size_t first_file = layout.size();
  layout.insert(layout.end(), submission.files.layout.begin(), submission.files.layout.end());
  const ChunkSource source = [&](size_t tensor, uint64_t offset,
                                 std::span<char> out) -> absl::StatusOr<uint32_t> {
    if (submission.init && tensor < first_file)
      return FileSource(*submission.init, layout)(tensor, offset, out);
    submission.files.contents[tensor - first_file].copy(out.data(), out.size(), offset);
    return Crc32({out.data(), out.size()});
  };
  const bool uploads = !layout.empty();
  v1::SubmitJobResponse response;
  RETURN_IF_ERROR(Retry([&] {
    grpc::ClientContext context;
    SetTimeout(context, uploads ? kTransferTimeout : kCallTimeout);
    const auto writer = (uploads ? tensor_stub_ : stub_)->SubmitJob(&context, &response);
    v1::SubmitJobRequest request;
    *request.mutable_job() = submission.spec;
    request.set_request_id(request_id);
    request.set_init_preprocess(submission.init_preprocess);
    if (uploads) *request.mutable_init_layout() = ToProto(layout);
    if (writer->Write(request) && uploads) {
      request.Clear();
      // If this stops early, the coordinator's answer says why, or that the upload is truncated.
      SendTensors(layout, source, *request.mutable_chunk(), [&] {
        return writer->Write(request);
      }).IgnoreError();
    }
    writer->WritesDone();
    return FromGrpc(writer->Finish());
  }));
  return response.job_id();
}

absl::Status CoordinatorClient::ReadLog(
    v1::ReadLogRequest& request, const std::function<void(const v1::LogEntry&)>& show) const {
  while (true) {
    ASSIGN_OR_RETURN(const v1::ReadLogResponse page, Call(&Stub::ReadLog, request));
    if (page.entries().empty()) return absl::OkStatus();
    for (const v1::LogEntry& entry : page.entries()) {
      show(entry);
      request.set_after_sequence(entry.sequence());
    }
  }
}

absl::StatusOr<v1::JobStatus> CoordinatorClient::Watch(
    const std::string& job_id, Canceller& canceller,
    const std::function<void(const v1::JobStatus&)>& show) const {
  RETURN_IF_ERROR(CallForJob(&Stub::GetJob, job_id).status());
  v1::WatchJobRequest request;
  request.set_job_id(job_id);
  absl::Time give_up = absl::InfiniteFuture();
  absl::Status status;
  do {
    Canceller::Call call(canceller);
    const auto reader = stub_->WatchJob(call.context(), request);
    v1::WatchJobResponse response;
    while (reader->Read(&response)) {
      give_up = absl::InfiniteFuture();
      show(response.status());
    }
    status = FromGrpc(reader->Finish());
    if (HasEnded(response.status().state())) return response.status();
    // The token may have been replaced while it watched.
    if (absl::IsUnauthenticated(status) && response.has_status()) continue;
    if (!status.ok() && !IsConnectionError(status)) return status;
    if (give_up == absl::InfiniteFuture() && !canceller.cancelled()) {
      std::cerr << "The coordinator at " << address_ << " does not answer. Waiting for it.\n";
      give_up = MonotonicNow() + kWatchPatience;
    }
  } while (MonotonicNow() < give_up && canceller.Pause(kRetryPause));
  return absl::UnavailableError(
      absl::StrCat("gave up on the coordinator at ", address_, ": ", status.message()));
}

}  // namespace regatta
