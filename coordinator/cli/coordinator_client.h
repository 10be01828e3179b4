#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/base/status_macros.h"
#include "common/job/job_file.h"
#include "common/results/job_upload.h"
#include "common/rpc/client.h"
#include "common/tensor/tensor_file.h"
#include "regatta/v1/coordinator.grpc.pb.h"

namespace regatta {

// A job file, checked, with the weights that it starts from.
struct Submission {
  v1::JobSpec spec;
  std::optional<TensorReader> init;
  UploadedFiles files;
  // As in SubmitJobRequest.
  std::string init_preprocess;
};

// Every failure is InvalidArgument. What the job uploads is looked for beside the job file.
absl::StatusOr<Submission> LoadSubmission(const Path& job_file,
                                          const std::vector<std::string>& overrides,
                                          const AdjustJob& adjust = nullptr);

// The command line's connection to a coordinator.
class CoordinatorClient {
 public:
  using Stub = v1::CoordinatorService::Stub;

  explicit CoordinatorClient(const std::string& address);

  // Calls `attempt` until it gets through, or for a few seconds, which covers a restart.
  absl::Status Retry(const std::function<absl::Status()>& attempt) const;

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) const {
    Response response;
    RETURN_IF_ERROR(Retry([&] {
      grpc::ClientContext context;
      SetTimeout(context, kCallTimeout);
      return FromGrpc((stub().*method)(&context, request, &response));
    }));
    return response;
  }

  // For the requests that hold only a job's id.
  template <typename Request, typename Response>
  absl::StatusOr<Response> CallForJob(grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                                   const Request&, Response*),
                                      const std::string& job_id) const {
    Request request;
    request.set_job_id(job_id);
    return Call(method, request);
  }

  // Gives the job's id.
  absl::StatusOr<std::string> Submit(Submission& submission, const std::string& request_id) const;

  // Passes the entries after the request's `after_sequence` to `show`, and advances
  // `after_sequence` past them.
  absl::Status ReadLog(v1::ReadLogRequest& request,
                       const std::function<void(const v1::LogEntry&)>& show) const;

  // Passes each status to `show` until the job has ended, and gives the last. Once connected, it
  // waits out a coordinator that is down for up to ten minutes, and says so on stderr.
  absl::StatusOr<v1::JobStatus> Watch(const std::string& job_id, Canceller& canceller,
                                      const std::function<void(const v1::JobStatus&)>& show) const;

  Stub& stub() const { return *stub_; }
  // For calls that carry tensors.
  Stub& tensor_stub() const { return *tensor_stub_; }

 private:
  std::string address_;
  std::unique_ptr<Stub> stub_;
  std::unique_ptr<Stub> tensor_stub_;
};

}  // namespace regatta
