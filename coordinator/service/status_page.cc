#include "coordinator/service/status_page.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/job/traits.h"
#include "common/json/document.h"
#include "common/json/print_message.h"
#include "page_files.h"

namespace regatta {
namespace {

constexpr absl::Duration kSamplePeriod = absl::Milliseconds(200);
constexpr size_t kMaxJobs = 200;
constexpr size_t kMaxLanes = 256;
constexpr int kMaxPoints = 300;
constexpr int kMaxEvents = 20;

Json ToJson(const google::protobuf::Message& message) {
  return Json::parse(PrintMessage(message, JsonStyle::kReportLine));
}

Page PageOf(const Json& json) {
  return {"application/json", json.dump(-1, ' ', false, Json::error_handler_t::replace)};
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
  if (path == "/page.js") return Page{"text/javascript; charset=utf-8", kPageJs};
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
  for (v1::JobStatus& job : jobs | std::views::take(kMaxJobs)) {
    job.clear_workers();
    job.clear_quorum();
    job.clear_trust();
    json["jobs"].push_back(ToJson(job));
  }
  for (const v1::WorkerStatus& worker : workers) json["workers"].push_back(ToJson(worker));
  return PageOf(json);
}

absl::StatusOr<Page> StatusPage::Details(const std::string& job_id) {
  ASSIGN_OR_RETURN(const v1::GetJobResponse job,
                   runner_.Read([&](const Cluster& cluster, absl::Time now) {
                     return cluster.GetJob(job_id, now);
                   }));
  Catalog& catalog = runner_.store().catalog();
  ASSIGN_OR_RETURN(const std::vector<v1::RoundMetrics> rounds,
                   catalog.SampleMetrics(job_id, kMaxPoints));
  ASSIGN_OR_RETURN(const std::vector<v1::LogEntry> events, catalog.LastEvents(job_id, kMaxEvents));
  Json json = {{"status", ToJson(job.status())},
               {"strategy", KindOf(job.job().strategy())},
               {"rounds", Json::array()},
               {"events", Json::array()},
               {"timeline", Json::object()}};
  for (const v1::RoundMetrics& round : rounds) {
    Json& point = json["rounds"].emplace_back(
        Json{{"round", round.round()}, {"train_loss", round.train_loss()}});
    if (round.has_eval()) point["eval_loss"] = round.eval().loss();
    if (round.eval().has_accuracy()) point["accuracy"] = round.eval().accuracy();
  }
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
