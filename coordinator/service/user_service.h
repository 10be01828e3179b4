#pragma once

#include "common/rpc/guard.h"
#include "coordinator/service/audit.h"
#include "coordinator/service/cluster_runner.h"
#include "regatta/v1/coordinator.grpc.pb.h"

namespace regatta {

// The RPCs of coordinator.proto.
class UserService final : public v1::CoordinatorService::Service {
 public:
  // Without tokens, whoever gets in is an admin of the name `sole_user`, which may be empty.
  UserService(ClusterRunner& runner, Guard& guard, Audit& audit, std::string sole_user)
      : runner_(runner), guard_(guard), audit_(audit), sole_user_(std::move(sole_user)) {}

  using Context = grpc::ServerContext;

  grpc::Status SubmitJob(Context* context, grpc::ServerReader<v1::SubmitJobRequest>* reader,
                         v1::SubmitJobResponse* response) override;
  grpc::Status GetJob(Context* context, const v1::GetJobRequest* request,
                      v1::GetJobResponse* response) override;
  grpc::Status WatchJob(Context* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::WatchJobResponse>* writer) override;
  grpc::Status ListJobs(Context* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override;
  grpc::Status PauseJob(Context* context, const v1::PauseJobRequest* request,
                        v1::PauseJobResponse* response) override;
  grpc::Status ResumeJob(Context* context, const v1::ResumeJobRequest* request,
                         v1::ResumeJobResponse* response) override;
  grpc::Status CancelJob(Context* context, const v1::CancelJobRequest* request,
                         v1::CancelJobResponse* response) override;
  grpc::Status ChangeJob(Context* context, const v1::ChangeJobRequest* request,
                         v1::ChangeJobResponse* response) override;
  grpc::Status DeleteJob(Context* context, const v1::DeleteJobRequest* request,
                         v1::DeleteJobResponse* response) override;
  grpc::Status ReadLog(Context* context, const v1::ReadLogRequest* request,
                       v1::ReadLogResponse* response) override;
  grpc::Status ReadMetrics(Context* context, const v1::ReadMetricsRequest* request,
                           v1::ReadMetricsResponse* response) override;
  grpc::Status Download(Context* context, const v1::DownloadRequest* request,
                        grpc::ServerWriter<v1::DownloadResponse>* writer) override;
  grpc::Status ListWorkers(Context* context, const v1::ListWorkersRequest* request,
                           v1::ListWorkersResponse* response) override;
  grpc::Status DrainWorker(Context* context, const v1::DrainWorkerRequest* request,
                           v1::DrainWorkerResponse* response) override;
  grpc::Status EvictWorker(Context* context, const v1::EvictWorkerRequest* request,
                           v1::EvictWorkerResponse* response) override;
  grpc::Status ReadAudit(Context* context, const v1::ReadAuditRequest* request,
                         v1::ReadAuditResponse* response) override;

 private:
  absl::StatusOr<Grant> Caller(const Context& context);
  // The caller's name, if it may download, change and delete the job.
  absl::StatusOr<std::string> Permit(const Context& context, std::string_view call,
                                     const std::string& job_id);
  absl::Status Dismiss(const Context& context, const std::string& worker_id, bool at_once);
  absl::StatusOr<std::string> Create(const Context& context,
                                     grpc::ServerReader<v1::SubmitJobRequest>& reader);
  // Writes the start of a job whose `init_from` names another, and completes its record.
  absl::Status StartFromJob(const Context& context, const std::optional<Path>& files,
                            const Path& out, JobRecord& record);
  absl::StatusOr<v1::GetJobResponse> Describe(const std::string& job_id);
  // Like Describe, but from an id, a name or the start of an id.
  absl::StatusOr<v1::GetJobResponse> Find(const std::string& text);
  absl::StatusOr<v1::ChangeJobResponse> Change(const Context& context,
                                               const v1::ChangeJobRequest& request);
  absl::StatusOr<v1::ReadMetricsResponse> MetricsOf(const v1::ReadMetricsRequest& request);
  // `call` and `done` are for the audit, such as "PauseJob" and "paused".
  absl::Status Control(const Context& context, std::string_view call, std::string_view done,
                       const std::string& job_id,
                       absl::Status (Job::*action)(const std::string& actor));
  absl::Status Send(const std::string& actor, const v1::DownloadRequest& request,
                    grpc::ServerWriter<v1::DownloadResponse>& writer);

  ClusterRunner& runner_;
  Guard& guard_;
  Audit& audit_;
  std::string sole_user_;
  // Held from reading a job's settings to replacing them.
  Mutex changing_;
};

}  // namespace regatta
