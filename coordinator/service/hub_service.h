#pragma once

#include <atomic>
#include <string>

#include "common/numeric/codec.h"
#include "common/rpc/guard.h"
#include "common/rpc/metrics.h"
#include "common/tensor/splice.h"
#include "common/tensor/stream.h"
#include "coordinator/service/cluster_runner.h"
#include "regatta/v1/hub.grpc.pb.h"

namespace regatta {

// The RPCs of hub.proto. Tensors pass between the network and files here, outside the runner's
// lock; the runner sees an upload only once it has wholly arrived and passed its checks.
class HubService final : public v1::HubService::Service {
 public:
  // `lighthouse` is the address that workers are told; empty for an embedded one.
  HubService(ClusterRunner& runner, Guard& guard, std::string lighthouse)
      : runner_(runner), guard_(guard), lighthouse_(std::move(lighthouse)) {}

  void Collect(Metrics& metrics) const;

  grpc::Status Attend(grpc::ServerContext* context, const v1::AttendRequest* request,
                      grpc::ServerWriter<v1::AttendResponse>* writer) override;
  grpc::Status Report(grpc::ServerContext* context, const v1::ReportRequest* request,
                      v1::ReportResponse* response) override;
  grpc::Status Fetch(grpc::ServerContext* context, const v1::FetchRequest* request,
                     grpc::ServerWriter<v1::FetchResponse>* writer) override;
  grpc::Status Lease(grpc::ServerContext* context, const v1::LeaseRequest* request,
                     v1::LeaseResponse* response) override;
  grpc::Status Submit(grpc::ServerContext* context, grpc::ServerReader<v1::SubmitRequest>* reader,
                      v1::SubmitResponse* response) override;
  grpc::Status Record(grpc::ServerContext* context, grpc::ServerReader<v1::RecordRequest>* reader,
                      v1::RecordResponse* response) override;

 private:
  // What a task starts from.
  struct Source {
    // The file to read. Empty if there is none.
    Path path;
    // Absent for a user's file.
    std::optional<uint32_t> digest;
    bool mesh = false;
    Codec codec = Codec::kNone;

    // Under `personalized`: the client whose tensors to take from the round. A Score task gets the
    // `unscored` updates instead of the round.
    std::optional<uint32_t> client = {};
    std::vector<Update> unscored = {};
    // Chooses the tensors to send from the file. If null, those of the model are sent.
    Splice::Choice choice = nullptr;
  };

  // The tensors that the worker gets.
  absl::StatusOr<Splice> Open(const Source& source) ABSL_LOCKS_EXCLUDED(index_mu_);
  absl::StatusOr<Source> SourceOf(const v1::FetchRequest& request);

  // Calls `change(job, now)` for the task's job. Aborted if there is none.
  template <typename Change>
  auto WithJob(const v1::TaskRef& ref, Change change);
  // PermissionDenied if the task belongs to a worker other than the caller. Tasks never change
  // hands, so one check for each call is enough.
  absl::Status CheckOwner(const grpc::ServerContext& context, const v1::TaskRef& ref);
  // With `latest`, a replica gets the latest checkpoint even if that is no longer its task's.
  absl::StatusOr<Source> SourceOf(const v1::TaskRef& ref, bool latest);
  absl::Status SendModel(const v1::FetchRequest& request,
                         grpc::ServerWriter<v1::FetchResponse>& writer);
  absl::Status CheckUploadLayout(const v1::TaskRef& ref, const Layout& layout,
                                 const v1::TaskResult& result);
  absl::Status CheckModelLayout(const v1::TaskRef& ref, const Layout& layout);
  // Spools the tensors that follow `first`, if it has a layout, and calls
  // `accept(job, upload, bytes, now)` if they are sound.
  template <typename Request, typename Accept>
  absl::Status Receive(const v1::TaskRef& ref, const Request& first, const v1::TaskResult& result,
                       grpc::ServerReader<Request>& reader, Accept accept);
  // Tells the job of a fault of our own disk. The task is then no longer wanted.
  absl::Status DiskTrouble(const v1::TaskRef& ref, const absl::Status& error, uint64_t file_bytes);

  ClusterRunner& runner_;
  Guard& guard_;
  std::string lighthouse_;
  // The index of the round's file that was opened last. That file's header may list a state for
  // each of many shards, and is not worth parsing again for every task.
  Mutex index_mu_;
  std::shared_ptr<const TensorReader::Index> last_index_ ABSL_GUARDED_BY(index_mu_);
  std::atomic<uint64_t> bytes_sent_ = 0;
  std::atomic<uint64_t> bytes_received_ = 0;
};

}  // namespace regatta
