#include "coordinator/service/hub_service.h"

#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/job/adapters.h"
#include "common/privacy/changes.h"
#include "common/results/job_upload.h"
#include "common/rpc/client.h"
#include "coordinator/aggregation/merge.h"
#include "coordinator/core/clients.h"
#include "coordinator/service/upload_layouts.h"
#include "lighthouse/membership.h"

namespace regatta {
namespace {

// How often Attend looks for a closed connection between two repeats of the assignment. A few times
// is enough, as the lighthouse notices a closed connection at once.
constexpr int kPollsPerRepeat = 4;

// Repeating the assignment keeps a proxy from closing the stream as idle.
absl::Duration RepeatPeriod(const Cluster& cluster) {
  return std::max(absl::Seconds(1),
                  HeartbeatPeriod(cluster.heartbeat_timeout(), cluster.known_workers()));
}

absl::Status AsLayoutRefusal(const absl::Status& status) {
  return status.ok() ? status : Refusal(Rejection::kLayout, status.message());
}

}  // namespace

template <typename Change>
auto HubService::WithJob(const v1::TaskRef& ref, Change change) {
  using Result = std::invoke_result_t<Change, Job&, absl::Time>;
  return runner_.Update([&](Cluster& cluster, absl::Time now) -> Result {
    const absl::StatusOr<Job*> job = cluster.FindJob(ref.job_id());
    if (!job.ok()) return absl::AbortedError(job.status().message());
    return change(**job, now);
  });
}

absl::Status HubService::CheckOwner(const grpc::ServerContext& context, const v1::TaskRef& ref) {
  if (!guard_.enabled()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string owner,
                   WithJob(ref, [&](const Job& job, absl::Time) { return job.OwnerOf(ref); }));
  return owner.empty() ? absl::OkStatus() : guard_.CheckIs(context, owner);
}

void HubService::Collect(Metrics& metrics) const {
  metrics.Add("regatta_tensor_sent_bytes_total", "Tensor data sent to workers.",
              bytes_sent_.load());
  metrics.Add("regatta_tensor_received_bytes_total", "Tensor data received from workers.",
              bytes_received_.load());
}

grpc::Status HubService::Attend(grpc::ServerContext* context, const v1::AttendRequest* request,
                                grpc::ServerWriter<v1::AttendResponse>* writer) {
  const uint64_t incarnation = request->worker().incarnation();
  const LogFields about{.worker = request->worker().id()};
  absl::Status standing = guard_.CheckIs(*context, about.worker);
  if (standing.ok())
    standing =
        runner_.Update([&](Cluster& cluster, absl::Time) { return cluster.Attach(*request); });
  if (!standing.ok()) return ToGrpc(standing);
  WriteLog(Severity::kInfo, "connected, with " + request->worker().device().name(), about);
  uint64_t seen = 0;
  absl::Time sent = absl::InfinitePast();
  for (absl::Duration period; !context->IsCancelled() && !runner_.interrupted();) {
    const bool changed = runner_.AwaitAssignment(incarnation, seen, period / kPollsPerRepeat);
    if (!changed && MonotonicNow() - sent < period) continue;
    standing = guard_.CheckIs(*context, about.worker);
    if (!standing.ok()) break;
    bool silent = false;
    v1::AttendResponse response;
    response.set_lighthouse(lighthouse_);
    runner_.Read([&](const Cluster& cluster, absl::Time now) {
      silent = cluster.IsSilent(incarnation, now);
      period = RepeatPeriod(cluster);
      *response.mutable_heartbeat_timeout() = ToProto(cluster.heartbeat_timeout());
      if (std::optional<v1::Assignment> assignment = cluster.AssignmentOf(incarnation)) {
        *response.mutable_assignment() = *std::move(assignment);
      }
    });
    if (silent) standing = absl::UnavailableError("the worker has not reported for too long.");
    if (silent || !writer->Write(response)) break;
    sent = MonotonicNow();
  }
  runner_.Update([&](Cluster& cluster, absl::Time now) { cluster.Detach(incarnation, now); });
  WriteLog(Severity::kInfo, "disconnected", about);
  if (!standing.ok()) return ToGrpc(standing);
  return {grpc::StatusCode::UNAVAILABLE, "the coordinator is stopping."};
}

grpc::Status HubService::Report(grpc::ServerContext* context, const v1::ReportRequest* request,
                                v1::ReportResponse* response) {
  const std::string id = runner_.Read(
      [&](const Cluster& cluster, absl::Time) { return cluster.IdOf(request->incarnation()); });
  if (id.empty()) return grpc::Status::OK;
  if (const absl::Status own = guard_.CheckIs(*context, id); !own.ok()) return ToGrpc(own);
  v1::ReportRequest report = *request;
  const absl::Status owner =
      report.has_failure() ? CheckOwner(*context, report.failure().ref()) : absl::OkStatus();
  if (!owner.ok() && !absl::IsAborted(owner)) return ToGrpc(owner);
  if (!owner.ok()) report.clear_failure();
  const std::vector<v1::JobRelease> releases = runner_.Update([&](Cluster& cluster, absl::Time) {
    cluster.OnReport(report);
    return cluster.Releases(id, {report.stored_jobs().begin(), report.stored_jobs().end()});
  });
  response->mutable_releases()->Assign(releases.begin(), releases.end());
  return grpc::Status::OK;
}

grpc::Status HubService::Lease(grpc::ServerContext* context, const v1::LeaseRequest* request,
                               v1::LeaseResponse* response) {
  if (const absl::Status own = CheckOwner(*context, request->ref()); !own.ok()) return ToGrpc(own);
  const absl::StatusOr<v1::LeaseResponse> lease =
      WithJob(request->ref(), [&](Job& job, absl::Time now) { return job.Lease(*request, now); });
  if (lease.ok()) *response = *lease;
  return ToGrpc(lease.status());
}

absl::StatusOr<Splice> HubService::Open(const Source& source) {
  Splice tensors;
  for (const Update& update : source.unscored) {
    ASSIGN_OR_RETURN(TensorReader file, TensorReader::OpenStored(*update.upload));
    tensors.Add(std::move(file), [&](TensorInfo& tensor) {
      AddClientPrefix(update.shard, tensor);
      return tensor.role != v1::TENSOR_ROLE_PRIVATE;
    });
  }
  if (source.path.empty()) return tensors;
  const auto known = [&] {
    const Lock lock(index_mu_);
    return last_index_ != nullptr && source.digest == last_index_->digest ? last_index_ : nullptr;
  };
  ASSIGN_OR_RETURN(TensorReader file,
                   TensorReader::OpenStored(source.path, source.digest, known()));
  if (source.digest) {
    const Lock lock(index_mu_);
    last_index_ = file.index();
  }
  tensors.Add(std::move(file), [&](TensorInfo& tensor) {
    if (source.choice) return source.choice(tensor);
    return (source.mesh || Travels(tensor)) &&
           (!source.client || StripClientPrefix(*source.client, tensor));
  });
  return tensors;
}

absl::StatusOr<HubService::Source> HubService::SourceOf(const v1::TaskRef& ref, bool latest) {
  return WithJob(ref, [&](Job& job, absl::Time) -> absl::StatusOr<Source> {
    ASSIGN_OR_RETURN(const v1::Task task, job.FindTask(ref));
    Source source{.path = {}, .digest = {}, .mesh = job.plan().mesh};
    const std::optional<Progress>& progress = job.progress();
    if (task.has_initialize() && job.spec().model().has_init_from()) {
      source.path = runner_.store().InitPath(job.id());
      source.choice = [spec = job.spec()](const TensorInfo& tensor) {
        return Travels(tensor) && !IsJobFile(spec, tensor);
      };
    } else if (task.has_score()) {
      source.unscored = job.UnscoredUpdates();
    } else if (progress && !task.has_describe()) {
      if (!latest && task.model_digest() != progress->digest()) {
        return absl::AbortedError("the mesh has gone on from that checkpoint.");
      }
      source.path = runner_.store().RoundPath(job.id(), progress->round());
      source.digest = progress->digest();
      if (task.has_train()) source.codec = CodecOf(job.spec());
      if (job.plan().personalized()) source.client = job.SlotOf(ref);
    }
    return source;
  });
}

absl::StatusOr<HubService::Source> HubService::SourceOf(const v1::FetchRequest& request) {
  const v1::TaskRef& ref = request.ref();
  if (!request.module() && !request.shard_state()) return SourceOf(ref, /*latest=*/false);
  return WithJob(ref, [&](Job& job, absl::Time) -> absl::StatusOr<Source> {
    ASSIGN_OR_RETURN(const v1::Task task, job.FindTask(ref));
    const v1::JobSpec& spec = job.spec();
    if (request.module()) {
      if (!HasJobFiles(spec)) return absl::InvalidArgumentError("this job has no files to fetch.");
      return Source{.path = runner_.store().InitPath(job.id()),
                    .digest = {},
                    .choice = [spec](const TensorInfo& tensor) { return IsJobFile(spec, tensor); }};
    }
    const std::optional<Progress>& progress = job.progress();
    const std::optional<uint32_t> holder =
        progress ? StateHolder(job.plan(), *progress, task, job.SlotOf(ref)) : std::nullopt;
    if (!progress || !holder || !job.plan().hub_keeps_shard_states ||
        task.private_states().empty() || *task.private_states().rbegin() == 0)
      return absl::InvalidArgumentError("this task has no shard state to fetch.");
    return Source{.path = runner_.store().RoundPath(job.id(), progress->round()),
                  .digest = progress->digest(),
                  .choice = [name = ShardStateName(*holder)](TensorInfo& tensor) {
                    return std::exchange(tensor.name, kShardStateTensor) == name;
                  }};
  });
}

absl::Status HubService::DiskTrouble(const v1::TaskRef& ref, const absl::Status& error,
                                     uint64_t file_bytes) {
  return WithJob(ref, [&](Job& job, absl::Time now) {
    // A task that has ended may well find its model pruned.
    if (job.FindTask(ref).ok()) job.OnDiskError(ref.generation(), error, file_bytes, now);
    return absl::AbortedError(error.message());
  });
}

absl::Status HubService::SendModel(const v1::FetchRequest& request,
                                   grpc::ServerWriter<v1::FetchResponse>& writer) {
  const v1::TaskRef& ref = request.ref();
  ASSIGN_OR_RETURN(const Source source, SourceOf(request));
  absl::StatusOr<Splice> tensors = Open(source);
  if (!tensors.ok()) return DiskTrouble(ref, tensors.status(), 0);
  const Layout& layout = tensors->layout();
  if (layout.empty()) return absl::InvalidArgumentError("this task has no model to fetch.");
  v1::FetchResponse response;
  *response.mutable_layout() = ToProto(layout);
  writer.Write(response);
  const absl::Status sent = SendTensors(layout, tensors->Source(), *response.mutable_chunk(), [&] {
    bytes_sent_ += response.chunk().data().size();
    return writer.Write(response);
  });
  return sent.ok() || absl::IsCancelled(sent) ? sent : DiskTrouble(ref, sent, 0);
}

grpc::Status HubService::Fetch(grpc::ServerContext* context, const v1::FetchRequest* request,
                               grpc::ServerWriter<v1::FetchResponse>* writer) {
  if (const absl::Status own = CheckOwner(*context, request->ref()); !own.ok()) return ToGrpc(own);
  return ToGrpc(SendModel(*request, *writer));
}

absl::Status HubService::CheckUploadLayout(const v1::TaskRef& ref, const Layout& layout,
                                           const v1::TaskResult& result) {
  bool states_travel = false;
  ASSIGN_OR_RETURN(const v1::Task task, WithJob(ref, [&](Job& job, absl::Time) {
                     states_travel = job.plan().hub_keeps_shard_states;
                     return job.FindTask(ref);
                   }));
  if (task.has_finish()) {
    return AsLayoutRefusal(
        task.finish().main()
            ? CheckOutputLayout(layout)
            : absl::InvalidArgumentError("only the main script has files for the results."));
  }
  if (!task.has_train() || !states_travel || result.private_state() == 0)
    return CheckModelLayout(ref, layout);
  Layout model = layout;
  RETURN_IF_ERROR(AsLayoutRefusal(TakeShardState(model)));
  return CheckModelLayout(ref, model);
}

absl::Status HubService::CheckModelLayout(const v1::TaskRef& ref, const Layout& layout) {
  ASSIGN_OR_RETURN(const Source source, SourceOf(ref, /*latest=*/true));
  ASSIGN_OR_RETURN(const Plan plan, WithJob(ref, [](const Job& job, absl::Time) {
                     return absl::StatusOr<Plan>(job.plan());
                   }));
  if (!source.digest) return AsLayoutRefusal(CheckStartLayout(plan, layout));
  const absl::StatusOr<Splice> base = Open(source);
  if (base.ok()) {
    const Layout expected = plan.job().has_privacy() ? LayoutOfChanges(plan.job(), base->layout())
                                                     : UpdateLayout(source.codec, base->layout());
    return AsLayoutRefusal(CheckLaterLayout(plan, expected, layout));
  }
  // Another replica's checkpoint may just have replaced the file.
  runner_.Flush(ref.job_id());
  ASSIGN_OR_RETURN(const Source again, SourceOf(ref, /*latest=*/true));
  return again.path == source.path ? base.status() : CheckModelLayout(ref, layout);
}

template <typename Request, typename Accept>
absl::Status HubService::Receive(const v1::TaskRef& ref, const Request& first,
                                 const v1::TaskResult& result, grpc::ServerReader<Request>& reader,
                                 Accept accept) {
  Request later;
  const auto next = [&]() -> const v1::TensorChunk* {
    if (!reader.Read(&later)) return nullptr;
    bytes_received_ += later.chunk().data().size();
    return &later.chunk();
  };
  Upload upload;
  absl::Status status;
  uint64_t bytes = 0;
  if (first.has_layout()) {
    const absl::StatusOr<Layout> layout = FromProto(first.layout());
    status =
        layout.ok() ? CheckUploadLayout(ref, *layout, result) : AsLayoutRefusal(layout.status());
    if (status.ok()) {
      bytes = TotalBytes(*layout);
      upload = runner_.NewUpload();
      status = ReceiveFile(*layout, next, *upload).status();
    }
  }
  if (!status.ok() && !RejectionOf(status)) return DiskTrouble(ref, status, bytes);
  return WithJob(ref, [&](Job& job, absl::Time now) {
    return status.ok() ? accept(job, upload, bytes, now) : job.Reject(ref, status, now);
  });
}

grpc::Status HubService::Submit(grpc::ServerContext* context,
                                grpc::ServerReader<v1::SubmitRequest>* reader,
                                v1::SubmitResponse* /*response*/) {
  v1::SubmitRequest first;
  if (!reader->Read(&first) || !first.has_result()) {
    return {grpc::StatusCode::INVALID_ARGUMENT,
            "the first request must hold the result, with at most 2,000,000 values."};
  }
  const v1::TaskRef& ref = first.result().ref();
  if (const absl::Status own = CheckOwner(*context, ref); !own.ok()) return ToGrpc(own);
  const auto screen = [&](Job& job, absl::Time now) { return job.Screen(ref, now); };
  if (const std::optional<absl::Status> answer = WithJob(ref, screen)) return ToGrpc(*answer);
  return ToGrpc(Receive(ref, first, first.result(), *reader,
                        [&](Job& job, Upload upload, uint64_t bytes, absl::Time now) {
                          first.mutable_result()->set_bytes_sent(bytes);
                          return job.Accept(first.result(), std::move(upload), now);
                        }));
}

grpc::Status HubService::Record(grpc::ServerContext* context,
                                grpc::ServerReader<v1::RecordRequest>* reader,
                                v1::RecordResponse* response) {
  v1::RecordRequest first;
  if (!reader->Read(&first) || !first.has_progress()) {
    return {grpc::StatusCode::INVALID_ARGUMENT,
            "the first request must hold the progress, with at most 2,000,000 values."};
  }
  if (const absl::Status own = CheckOwner(*context, first.ref()); !own.ok()) return ToGrpc(own);
  const absl::Status recorded = Receive(first.ref(), first, {}, *reader,
                                        [&](Job& job, Upload upload, uint64_t, absl::Time now) {
                                          return job.Record(first, std::move(upload), now);
                                        });
  if (!recorded.ok()) return ToGrpc(recorded);
  if (first.has_layout()) runner_.Flush(first.ref().job_id());
  return ToGrpc(WithJob(first.ref(), [&](const Job& job, absl::Time) {
    const std::optional<Progress>& stored = job.progress();
    response->set_checkpoint_round(stored ? stored->round() : 0);
    return absl::OkStatus();
  }));
}

}  // namespace regatta
