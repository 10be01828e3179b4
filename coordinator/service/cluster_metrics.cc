#include "coordinator/service/cluster_metrics.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

void AddClients(const v1::JobStatus& job, Metrics& metrics) {
  for (const v1::ClientResult& client : job.eval().clients()) {
    const std::string number = absl::StrCat(client.shard());
    const Metrics::Labels of_client = {
        {"job_id", job.id()}, {"client", number}, {"worker", client.worker()}};
    metrics.Add("regatta_client_eval_loss", "The latest evaluation's loss on a client's own data.",
                client.loss(), of_client);
    if (client.has_accuracy())
      metrics.Add("regatta_client_eval_accuracy_ratio", "The latest evaluation's accuracy there.",
                  client.accuracy(), of_client);
  }
  for (int i = 0; i < job.trust_size(); ++i) {
    for (int j = 0; j < job.trust(i).values_size(); ++j) {
      metrics.Add("regatta_trust_ratio", "What a client took from a peer in the last round.",
                  job.trust(i).values(j).number_value(),
                  {{"job_id", job.id()}, {"client", absl::StrCat(i)}, {"peer", absl::StrCat(j)}});
    }
  }
}

void AddJob(const v1::JobStatus& job, Metrics& metrics) {
  const Metrics::Labels of_job = {{"job_id", job.id()}};
  metrics.Add("regatta_job_round", "Rounds committed.", job.round(), of_job);
  metrics.Add("regatta_job_checkpoint_round", "The round of the last checkpoint.",
              job.checkpoint_round(), of_job);
  metrics.Add("regatta_job_samples", "Samples committed.", job.samples(), of_job);
  metrics.Add("regatta_job_update_bytes", "Tensor data that workers sent for committed rounds.",
              job.bytes_sent(), of_job);
  if (job.has_last_commit_time()) {
    metrics.Add("regatta_job_last_commit_timestamp_seconds", "When the last round was committed.",
                job.last_commit_time().seconds(), of_job);
    metrics.Add("regatta_job_train_loss", "The last round's training loss.", job.train_loss(),
                of_job);
  }
  if (job.has_eval()) {
    metrics.Add("regatta_job_eval_loss", "The latest evaluation's loss.", job.eval().loss(),
                of_job);
  }
  if (job.eval().has_accuracy()) {
    metrics.Add("regatta_job_eval_accuracy_ratio", "The latest evaluation's accuracy.",
                job.eval().accuracy(), of_job);
  }
  AddClients(job, metrics);
  for (const auto& [reason, count] : job.rejected_updates()) {
    metrics.Add("regatta_rejected_updates_total", "Updates that did not count.", count,
                {{"job_id", job.id()}, {"reason", reason}});
  }
  for (const v1::JobWorker& worker : job.workers()) {
    if (worker.phase() == "left") continue;
    const Metrics::Labels of_worker = {{"job_id", job.id()}, {"worker", worker.id()}};
    metrics.Add("regatta_worker_samples_per_second", "A worker's measured training speed.",
                worker.samples_per_second(), of_worker);
    metrics.Add("regatta_worker_idle_seconds", "A worker's wait for others in committed rounds.",
                worker.idle_seconds(), of_worker);
  }
}

}  // namespace

void AddClusterMetrics(const std::vector<v1::JobStatus>& jobs,
                       const std::vector<v1::WorkerStatus>& workers, Metrics& metrics) {
  for (const v1::JobState state : {v1::JOB_STATE_QUEUED, v1::JOB_STATE_RUNNING}) {
    metrics.Add("regatta_jobs", "Jobs by state.",
                std::ranges::count(jobs, state, &v1::JobStatus::state),
                {{"state", StateName(state)}});
  }
  for (const std::string state : {"idle", "busy", "draining", "unreachable"}) {
    metrics.Add("regatta_workers", "Workers by state.",
                std::ranges::count(workers, state, &v1::WorkerStatus::state), {{"state", state}});
  }
  for (const v1::JobStatus& job : jobs) {
    if (job.state() != v1::JOB_STATE_QUEUED) AddJob(job, metrics);
  }
}

}  // namespace regatta
