#include "coordinator/service/cluster_metrics.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/evaluation.h"
#include "common/job/traits.h"
#include "common/tensor/stream.h"

namespace regatta {
namespace {

void AddClients(const v1::JobStatus& job, Metrics& metrics) {
  for (const v1::ClientResult& client : job.eval().clients()) {
    const std::string number = absl::StrCat(client.shard());
    const Metrics::Labels of_client = {
        {"job_id", job.id()}, {"client", number}, {"worker", client.worker()}};
    for (const auto& [name, value] : client.metrics()) {
      metrics.Add("regatta_client_eval_figure", "A named figure of the latest evaluation there.",
                  value,
                  {{"job_id", job.id()},
                   {"client", number},
                   {"worker", client.worker()},
                   {"figure", name}});
    }
    if (HasLoss(client))
      metrics.Add("regatta_client_eval_loss",
                  "The latest evaluation's loss on a client's own data.", client.loss(), of_client);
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

// Every counter is exported even while it is zero, or Prometheus would miss its first rise.
void AddCounters(const v1::JobStatus& job, Metrics& metrics) {
  const auto value_in = [](const auto& map, std::string_view key) {
    return map.contains(key) ? map.at(key) : 0;
  };
  for (const std::string_view phase :
       {"waiting", "loading", "training", "scoring", "storing", "evaluating", "finishing"}) {
    metrics.Add("regatta_job_phase_seconds_total", "Where a job's time has gone.",
                value_in(job.phase_seconds(), phase), {{"job_id", job.id()}, {"phase", phase}});
  }
  for (const std::string_view reason : kRejectionNames) {
    metrics.Add("regatta_rejected_updates_total", "Updates that did not count.",
                value_in(job.rejected_updates(), reason),
                {{"job_id", job.id()}, {"reason", reason}});
  }
}

void AddJob(const v1::JobStatus& job, Metrics& metrics) {
  const Metrics::Labels of_job = {{"job_id", job.id()}};
  metrics.Add("regatta_job_round", "Rounds committed.", job.round(), of_job);
  metrics.Add("regatta_job_checkpoint_round", "The round of the last checkpoint.",
              job.checkpoint_round(), of_job);
  metrics.Add("regatta_job_total_rounds", "The round at which it ends.", job.total_rounds(),
              of_job);
  metrics.Add("regatta_job_waiting", "1 while it waits for something.", !job.waiting_for().empty(),
              of_job);
  metrics.Add(
      "regatta_job_workers", "Workers in its slots.",
      std::ranges::count_if(job.workers(),
                            [](const v1::JobWorker& worker) { return worker.phase() != "left"; }),
      of_job);
  if (job.has_last_checkpoint_time()) {
    metrics.Add("regatta_job_last_checkpoint_timestamp_seconds",
                "When the last checkpoint was stored.", job.last_checkpoint_time().seconds(),
                of_job);
  }
  metrics.Add("regatta_job_samples", "Samples committed.", job.samples(), of_job);
  metrics.Add("regatta_job_update_bytes", "Tensor data that workers sent for committed rounds.",
              job.bytes_sent(), of_job);
  if (job.has_last_commit_time()) {
    metrics.Add("regatta_job_last_commit_timestamp_seconds", "When the last round was committed.",
                job.last_commit_time().seconds(), of_job);
    if (!std::isnan(job.train_loss()))
      metrics.Add("regatta_job_train_loss", "The last round's training loss.", job.train_loss(),
                  of_job);
  }
  for (const auto& [name, value] : job.train_metrics()) {
    metrics.Add("regatta_job_train_figure", "A named figure of the last round's training.", value,
                {{"job_id", job.id()}, {"figure", name}});
  }
  for (const auto& [name, value] : job.eval().metrics()) {
    metrics.Add("regatta_job_eval_figure", "A named figure of the latest evaluation.", value,
                {{"job_id", job.id()}, {"figure", name}});
  }
  if (job.has_eval() && HasLoss(job.eval())) {
    metrics.Add("regatta_job_eval_loss", "The latest evaluation's loss.", job.eval().loss(),
                of_job);
  }
  if (job.eval().has_accuracy()) {
    metrics.Add("regatta_job_eval_accuracy_ratio", "The latest evaluation's accuracy.",
                job.eval().accuracy(), of_job);
  }
  if (job.has_seconds_left())
    metrics.Add("regatta_job_seconds_left", "An estimate from its recent rounds.",
                job.seconds_left(), of_job);
  if (job.has_privacy())
    metrics.Add("regatta_job_epsilon", "The privacy that it has spent.", job.privacy().epsilon(),
                of_job);
  metrics.Add("regatta_job_failures_total", "Lost workers, failed tasks and restarts.",
              job.failures(), of_job);
  AddClients(job, metrics);
  AddCounters(job, metrics);
  for (const v1::JobWorker& worker : job.workers()) {
    if (worker.phase() == "left") continue;
    const Metrics::Labels of_worker = {{"job_id", job.id()}, {"worker", worker.id()}};
    metrics.Add("regatta_worker_samples_per_second", "A worker's measured training speed.",
                worker.samples_per_second(), of_worker);
    metrics.Add("regatta_worker_idle_seconds", "A worker's wait for others in committed rounds.",
                worker.idle_seconds(), of_worker);
  }
}

void AddWorker(const v1::WorkerStatus& worker, Metrics& metrics) {
  const v1::Device& device = worker.device();
  metrics.Add("regatta_worker_info", "Always 1.", 1,
              {{"worker", worker.id()},
               {"kind", Printable(device.kind(), 16)},
               {"device", Printable(device.name(), 128)}});
  if (device.kind() != "cuda") return;
  const Metrics::Labels own = {{"worker", worker.id()}};
  metrics.Add("regatta_gpu_memory_bytes", "The memory of a worker's GPU.", device.memory_bytes(),
              own);
  if (worker.gpu_usage().has_memory_used_bytes()) {
    metrics.Add("regatta_gpu_memory_used_bytes", "The GPU's memory in use, by any process.",
                worker.gpu_usage().memory_used_bytes(), own);
  }
  if (worker.gpu_usage().has_utilization()) {
    metrics.Add("regatta_gpu_utilization_ratio", "The share of the time that it computes.",
                worker.gpu_usage().utilization(), own);
  }
}

}  // namespace

void AddClusterMetrics(const Census& census, absl::Time now, Metrics& metrics) {
  const auto& [counts, jobs, workers] = census;
  for (int number = v1::JOB_STATE_QUEUED; number <= v1::JobState_MAX; ++number) {
    const auto state = static_cast<v1::JobState>(number);
    metrics.Add("regatta_jobs", "Jobs by state.", counts.contains(state) ? counts.at(state) : 0,
                {{"state", StateName(state)}});
  }
  const auto oldest = std::ranges::find(jobs, v1::JOB_STATE_QUEUED, &v1::JobStatus::state);
  metrics.Add(
      "regatta_queue_oldest_seconds", "The age of the oldest queued job.",
      oldest == jobs.end() ? 0 : absl::ToDoubleSeconds(now - FromProto(oldest->submit_time())));
  for (const v1::WorkerStatus& worker : workers) {
    if (worker.state() != "unreachable") AddWorker(worker, metrics);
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
