#include "coordinator/service/status_page.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/job/evaluation.h"
#include "common/job/traits.h"
#include "common/json/document.h"
#include "common/json/print_message.h"
#include "page_files.h"

namespace regatta {
namespace {

constexpr absl::Duration kSamplePeriod = absl::Milliseconds(200);
constexpr size_t kMaxJobs = 2000;
constexpr size_t kMaxLanes = 256;
constexpr int kMaxPoints = 300;
constexpr int kMaxEvents = 20;
constexpr int kMaxOutputLines = 40;
constexpr uint32_t kMaxSites = 32;

Json ToJson(const google::protobuf::Message& message) {
  return JsonOf(message, JsonStyle::kReportLine);
}

Page PageOf(const Json& json) { return {"application/json", PrintDocument(json)}; }

// What the list of jobs shows, with only the fields that are set.
Json RowOf(v1::JobStatus job) {
  job.clear_workers();
  job.clear_quorum();
  job.clear_trust();
  job.clear_initial_eval();
  job.clear_left_out();
  job.clear_jobs_ahead();
  job.clear_phase_seconds();
  job.clear_train_metrics();
  if (job.has_eval()) job.mutable_eval()->clear_clients();
  return JsonOf(job, JsonStyle::kSettings);
}

// `Result` is an EvalResult or a ClientResult. An earlier release stored no named figures.
template <typename Result>
Json FiguresIn(const Result& result) {
  Json figures = Json::object();
  if (HasLoss(result)) figures[kLossMetric] = result.loss();
  if (result.has_accuracy()) figures[kAccuracyMetric] = result.accuracy();
  for (const auto& [name, value] : result.metrics()) figures[name] = value;
  return figures;
}

// A round's figures by name, under "train" and "test", and the same for each of the first sites.
Json PointOf(const v1::RoundMetrics& line, bool has_sites) {
  Json point = {{"round", line.round()}, {"train", {{kLossMetric, line.train_loss()}}}};
  for (const auto& [name, value] : line.train_metrics()) point["train"][name] = value;
  if (line.has_eval()) point["test"] = FiguresIn(line.eval());
  if (!has_sites) return point;
  Json& sites = point["sites"] = Json::object();
  for (const v1::UpdateMetrics& update : line.updates()) {
    if (update.shard() >= kMaxSites) continue;
    sites[std::to_string(update.shard())] = {{"worker", update.worker()},
                                             {"train", {{kLossMetric, update.train_loss()}}}};
  }
  for (const v1::ClientResult& client : line.eval().clients()) {
    if (client.shard() >= kMaxSites) continue;
    Json& site = sites[std::to_string(client.shard())];
    site["worker"] = client.worker();
    site["test"] = FiguresIn(client);
  }
  for (const uint32_t shard : line.omitted_shards()) {
    if (shard < kMaxSites) sites[std::to_string(shard)]["absent"] = true;
  }
  return point;
}

// [phase, begin, end] by worker, in seconds before `now`.
Json LanesOf(const Timelines::Job& job, absl::Time now) {
  Json lanes = Json::object();
  const auto ago = [now](absl::Time time) {
    return static_cast<double>(absl::ToInt64Milliseconds(now - time)) / 1000;
  };
  for (const auto& [worker, lane] : job.lanes | std::views::take(kMaxLanes)) {
    for (const Timelines::Span& span : lane.spans)
      lanes[worker].push_back({span.phase, ago(span.begin), ago(span.end)});
  }
  return lanes;
}

}  // namespace

StatusPage::StatusPage(ClusterRunner& runner)
    : runner_(runner), sampler_([this] {
        while (!stopping_.Await(kSamplePeriod)) {
          const std::vector<Sighting> sightings =
              runner_.Read([](const Cluster& cluster, absl::Time) { return cluster.Sightings(); });
          const Lock lock(mu_);
          timelines_.Observe(sightings, MonotonicNow());
        }
      }) {}

StatusPage::~StatusPage() {
  stopping_.Raise();
  sampler_.join();
}

absl::StatusOr<Page> StatusPage::Get(const std::string& path) {
  if (path == "/") return Page{"text/html; charset=utf-8", kPageHtml};
  if (path == "/page.css") return Page{"text/css; charset=utf-8", kPageCss};
  for (const auto& [name, text] : kPageScripts) {
    if (path == name) return Page{"text/javascript; charset=utf-8", text};
  }
  if (path == "/api/cluster") return Overview();
  if (std::string_view id = path; absl::ConsumePrefix(&id, "/api/jobs/"))
    return Details(std::string(id));
  return absl::NotFoundError("there is no such page.");
}

Page StatusPage::Overview() {
  auto [jobs, workers] = runner_.Read([](const Cluster& cluster, absl::Time now) {
    return std::pair(cluster.ListJobs(/*active_only=*/false, now), cluster.ListWorkers());
  });
  std::ranges::reverse(jobs);
  std::ranges::stable_sort(jobs, {}, [](const v1::JobStatus& job) {
    return std::pair(job.state() != v1::JOB_STATE_RUNNING, HasEnded(job.state()));
  });
  Json json = {{"version", REGATTA_VERSION},
               {"job_count", jobs.size()},
               {"jobs", Json::array()},
               {"workers", Json::array()}};
  for (v1::JobStatus& job : jobs | std::views::take(kMaxJobs))
    json["jobs"].push_back(RowOf(std::move(job)));
  for (const v1::WorkerStatus& worker : workers) json["workers"].push_back(ToJson(worker));
  return PageOf(json);
}

absl::StatusOr<Page> StatusPage::Details(const std::string& text) {
  ASSIGN_OR_RETURN(
      const v1::GetJobResponse job, runner_.Read([&](const Cluster& cluster, absl::Time now) {
        const absl::StatusOr<std::string> id = cluster.Identify(text);
        return id.ok() ? cluster.GetJob(*id, now) : absl::NotFoundError(id.status().message());
      }));
  const std::string& job_id = job.status().id();
  Catalog& catalog = runner_.store().catalog();
  ASSIGN_OR_RETURN(const std::vector<v1::RoundMetrics> rounds,
                   catalog.SampleMetrics(job_id, kMaxPoints));
  ASSIGN_OR_RETURN(const std::vector<v1::LogEntry> events, catalog.LastEvents(job_id, kMaxEvents));
  ASSIGN_OR_RETURN(const std::vector<v1::LogEntry> output,
                   catalog.LastOutput(job_id, kMaxOutputLines));
  Json json = {
      {"status", ToJson(job.status())}, {"settings", JsonOf(job.job(), JsonStyle::kSettings)},
      {"output", Json::array()},        {"rounds", Json::array()},
      {"events", Json::array()},        {"timeline", Json::object()}};
  const bool has_sites = Plan(job.job()).has_owners;
  for (const v1::RoundMetrics& round : rounds) json["rounds"].push_back(PointOf(round, has_sites));
  for (const v1::LogEntry& line : output | std::views::reverse)
    json["output"].push_back({line.worker(), line.text()});
  for (const v1::LogEntry& event : events) json["events"].push_back(ToJson(event));
  const Lock lock(mu_);
  if (const auto found = timelines_.jobs().find(job_id); found != timelines_.jobs().end())
    json["timeline"] = LanesOf(found->second, MonotonicNow());
  return PageOf(json);
}

void StatusPage::Collect(Metrics& metrics) {
  const Lock lock(mu_);
  for (const auto& [job_id, job] : timelines_.jobs()) {
    for (const auto& [worker, lane] : job.lanes) {
      if (!job.running || !lane.present) continue;
      for (const auto& [phase, time] : lane.totals) {
        metrics.Add("regatta_worker_phase_seconds_total",
                    "Where a worker's time has gone, as sampled.", absl::ToDoubleSeconds(time),
                    {{"job_id", job_id}, {"worker", worker}, {"phase", phase}});
      }
    }
  }
}

}  // namespace regatta
