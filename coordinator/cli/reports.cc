#include "coordinator/cli/reports.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/evaluation.h"
#include "common/job/traits.h"
#include "coordinator/core/ledger.h"

namespace regatta {
namespace {

using Row = std::vector<std::string>;

std::string FormatTable(std::vector<Row> rows) {
  std::vector<size_t> widths(rows[0].size());
  for (Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(row[i]);
      widths[i] = std::max(widths[i], row[i].size());
    }
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppendFormat(&text, "%-*s  ", static_cast<int>(widths[i]), row[i]);
    }
    absl::StripTrailingAsciiWhitespace(&text);
    text += '\n';
  }
  return text;
}

std::string FormatTime(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", FromProto(time), absl::LocalTimeZone());
}

// With three digits at least, so that a slow worker's is not zero.
std::string FormatRate(double rate) {
  if (rate <= 0) return "-";
  return rate < 100 ? absl::StrFormat("%.3g", rate) : absl::StrFormat("%.0f", rate);
}

// "3 of 8", or for a job whose steps are not yet known "0 of 2 epochs".
std::string FormatRound(const v1::JobStatus& status, std::string_view of) {
  const bool unknown = status.total_rounds() == 0 && status.total_epochs() > 0;
  return absl::StrCat(
      status.round(), of,
      unknown ? Counted(status.total_epochs(), "epoch") : absl::StrCat(status.total_rounds()));
}

// "40 s left, 1200 samples/s". Empty if neither is known.
std::string FormatPace(const v1::JobStatus& status) {
  std::vector<std::string> parts;
  if (status.has_seconds_left()) parts.push_back(FormatSeconds(status.seconds_left()) + " left");
  if (status.tokens_per_second() > 0) {
    parts.push_back(FormatRate(status.tokens_per_second()) + " tokens/s");
  } else if (status.samples_per_second() > 0) {
    parts.push_back(FormatRate(status.samples_per_second()) + " samples/s");
  }
  return absl::StrJoin(parts, ", ");
}

std::string FormatQueue(const v1::JobStatus& status) {
  if (status.queue_position() == 0) return "";
  const uint32_t unnamed = status.queue_position() - 1 - status.jobs_ahead_size();
  return absl::StrCat("position ", status.queue_position(),
                      status.jobs_ahead().empty() ? "" : ", behind ",
                      absl::StrJoin(status.jobs_ahead(), ", "),
                      unnamed == 0 ? "" : absl::StrCat(" and ", unnamed, " more"));
}

// The best round's score, which is what the jobs of a sweep are compared by.
std::string FormatBest(const v1::JobStatus& job) {
  const v1::EvalResult& best = job.best_eval();
  if (!job.has_best_eval()) return "";
  const auto figure = best.metrics().find(best.judged_by());
  return figure == best.metrics().end()
             ? absl::StrFormat("loss %.4f at %d", best.loss(), best.round())
             : absl::StrFormat("%s %.4f at %d", figure->first, figure->second, best.round());
}

// By a differing setting's path: its last part, or all of it if another path ends alike.
std::map<std::string, std::string> ShortNames(const v1::ListJobsResponse& jobs) {
  std::map<std::string, std::set<std::string>> paths;
  for (const v1::JobStatus& job : jobs.jobs()) {
    for (const auto& [path, value] : job.differing_settings())
      paths[path.substr(path.rfind('.') + 1)].insert(path);
  }
  std::map<std::string, std::string> names;
  for (const auto& [last, alike] : paths) {
    for (const std::string& path : alike) names[path] = alike.size() == 1 ? last : path;
  }
  return names;
}

std::string FormatDifferences(const v1::JobStatus& job,
                              const std::map<std::string, std::string>& names) {
  std::vector<std::string> parts;
  const auto& settings = job.differing_settings();
  for (const auto& [path, value] :
       std::map<std::string, std::string>(settings.begin(), settings.end()))
    parts.push_back(value == "{}" ? names.at(path) : absl::StrCat(names.at(path), "=", value));
  return Printable(absl::StrJoin(parts, " "), 100);
}

template <typename Map>
std::string FormatPairs(const Map& pairs) {
  const std::map<std::string, typename Map::mapped_type> sorted(pairs.begin(), pairs.end());
  return absl::StrJoin(sorted, " ", absl::PairFormatter("="));
}

std::string FormatPhase(const v1::JobWorker& worker) {
  if (worker.progress() <= 0) return worker.phase();
  return absl::StrFormat("%s %.0f%%", worker.phase(), 100 * worker.progress());
}

std::string FormatRoster(const v1::JobStatus& status) {
  std::vector<Row> rows = {
      {"WORKER", "DEVICE", "PHASE", "SAMPLES", "PER SECOND", "IDLE", "LAST ERROR"}};
  for (const v1::JobWorker& worker : status.workers()) {
    rows.push_back({worker.id(), worker.device(), FormatPhase(worker),
                    worker.samples() > 0 ? absl::StrCat(worker.samples()) : "-",
                    FormatRate(worker.samples_per_second()),
                    absl::StrFormat("%.1f s", worker.idle_seconds()), worker.last_error()});
  }
  return FormatTable(std::move(rows));
}

std::string FormatClients(const v1::EvalResult& eval) {
  if (eval.clients().empty()) return "";
  std::vector<Row> rows = {
      {"CLIENT", "WORKER", "LOSS", "PERPLEXITY", "ACCURACY", "TEST SAMPLES", ""}};
  for (const v1::ClientResult& client : eval.clients()) {
    rows.push_back(
        {absl::StrCat(client.shard()), client.worker(),
         HasLoss(client) ? absl::StrFormat("%.4f", client.loss()) : "-",
         client.has_perplexity() ? absl::StrFormat("%.2f", client.perplexity()) : "-",
         client.has_accuracy() ? absl::StrFormat("%.2f%%", 100 * client.accuracy()) : "-",
         absl::StrCat(client.samples()), DescribeOtherFigures(client)});
    if (!rows.back().back().empty()) rows[0].back() = "OTHER FIGURES";
  }
  return "\n" + FormatTable(std::move(rows));
}

std::string FormatTrust(const v1::JobStatus& status) {
  if (status.trust().empty()) return "";
  std::vector<Row> rows = {{"TRUST"}};
  for (int i = 0; i < status.trust_size(); ++i) {
    rows[0].push_back(absl::StrCat("IN ", i));
    rows.push_back({absl::StrCat("client ", i)});
    for (const auto& weight : status.trust(i).values())
      rows.back().push_back(absl::StrFormat("%.3f", weight.number_value()));
  }
  return "\n" + FormatTable(std::move(rows));
}

std::string FormatUsage(const v1::GpuUsage& usage) {
  std::vector<std::string> parts;
  if (usage.has_utilization())
    parts.push_back(absl::StrFormat("%.0f%%", 100 * usage.utilization()));
  if (usage.has_memory_used_bytes()) parts.push_back(FormatBytes(usage.memory_used_bytes()));
  return absl::StrJoin(parts, ", ");
}

std::string FormatDevices(const v1::WorkerStatus& worker) {
  const std::string& own = worker.device().name();
  const std::string& of_scripts = worker.script_device().name();
  return of_scripts.empty() || of_scripts == own
             ? own
             : absl::StrCat(own, " (scripts: ", of_scripts, ")");
}

// A line for each reason that is not empty, with the workers that give it.
std::string FormatReasons(const v1::ListWorkersResponse& workers, std::string_view lead,
                          std::string (*reason_of)(const v1::WorkerStatus&)) {
  std::map<std::string, std::vector<std::string>> sharing;
  for (const v1::WorkerStatus& worker : workers.workers()) {
    const std::string reason = reason_of(worker);
    if (!reason.empty()) sharing[Printable(reason)].push_back(Printable(worker.id()));
  }
  std::string text;
  for (const auto& [reason, ids] : sharing)
    absl::StrAppend(&text, lead, absl::StrJoin(ids, ", "), ": ", reason, "\n");
  return text;
}

}  // namespace

std::string FormatStatus(const v1::JobStatus& status) {
  std::vector<Row> rows;
  const auto add = [&](const char* name, std::string value) {
    if (!value.empty()) rows.push_back({name, std::move(value)});
  };
  add("job", status.id());
  add("owner", status.owner());
  add("state", StateName(status.state()));
  add("reason", status.reason());
  add("waiting for", status.waiting_for());
  add("queue", FormatQueue(status));
  add("round", absl::StrFormat("%s (checkpoint: %d)", FormatRound(status, " of "),
                               status.checkpoint_round()));
  if (status.stopped_early()) add("stopped early", DescribeEarlyStop(status));
  add("pace", FormatPace(status));
  if (status.has_start_time()) {
    add("started", absl::StrCat(FormatTime(status.start_time()),
                                status.has_end_time() ? ", and ran for " : ", and has run for ",
                                FormatSeconds(status.run_seconds())));
  }
  if (status.has_last_commit_time()) add("last commit", FormatTime(status.last_commit_time()));
  if (status.has_privacy()) {
    add("privacy", DescribeSpent(status.privacy()));
  } else if (status.has_last_commit_time()) {
    const std::string figures = DescribeTraining(status.train_loss(), status.train_metrics());
    add("trained",
        absl::StrFormat("%s in %.1f s%s", Counted(status.samples(), "sample"),
                        status.train_seconds(), figures.empty() ? "" : ", last " + figures));
  }
  if (status.bytes_sent() > 0) add("sent", FormatBytes(status.bytes_sent()) + " of updates");
  if (status.has_eval()) add("evaluation", DescribeEvaluation(status.eval()));
  if (status.has_best_eval() && status.best_eval().round() != status.eval().round())
    add("best", DescribeEvaluation(status.best_eval()));
  if (status.omitted_shards() > 0) add("omitted", Counted(status.omitted_shards(), "shard"));
  if (status.short_steps() > 0) {
    add("short steps",
        absl::StrCat(status.short_steps(), " had a smaller joined batch, as workers were missing"));
  }
  add("rejected", FormatPairs(status.rejected_updates()));
  add("quorum", status.quorum().reason());
  add("advice", status.advice());
  return FormatTable(std::move(rows)) +
         (status.workers().empty() ? "" : "\n" + FormatRoster(status)) +
         FormatClients(status.eval()) + FormatTrust(status) + FormatFaults(status) +
         FormatLeftOut(status);
}

std::string FormatFaults(const v1::JobStatus& status) {
  if (status.failures() == 0 || status.state() == v1::JOB_STATE_FAILED) return "";
  return absl::StrCat(
      "It survived ", Counted(status.failures(), "failure"),
      status.has_lost_seconds() ? ", and lost " + FormatSeconds(status.lost_seconds()) : "", ".\n");
}

std::string FormatLeftOut(const v1::JobStatus& status) {
  const std::string lacks = DescribeLeftOut(status);
  return lacks.empty() ? "" : "Left out: " + Printable(lacks, 4000) + ".\n";
}

std::string FormatJobs(const v1::ListJobsResponse& jobs) {
  std::vector<Row> rows = {{"JOB", "OWNER", "STATE", "ROUND", "SCORE", "BEST", "PRIORITY",
                            "SUBMITTED", "RAN FOR", "SETTINGS", "NOTE"}};
  const std::map<std::string, std::string> names = ShortNames(jobs);
  for (const v1::JobStatus& job : jobs.jobs()) {
    std::string note =
        job.waiting_for().empty() ? job.reason() : "waiting for " + job.waiting_for();
    if (note.empty()) note = job.stopped_early() ? "stopped early" : FormatPace(job);
    const uint32_t position = job.queue_position();
    rows.push_back(
        {job.id(), job.owner(),
         absl::StrCat(StateName(job.state()), position == 0 ? "" : absl::StrCat(" #", position)),
         FormatRound(job, "/"), job.has_eval() ? DescribeScore(job.eval()) : "", FormatBest(job),
         absl::StrCat(job.priority()), FormatTime(job.submit_time()),
         job.has_start_time() ? FormatSeconds(job.run_seconds()) : "",
         FormatDifferences(job, names), Printable(note, 80)});
  }
  return FormatTable(std::move(rows));
}

std::string FormatWorkers(const v1::ListWorkersResponse& workers) {
  std::vector<Row> rows = {
      {"WORKER", "STATE", "JOB", "PHASE", "DEVICE", "MEMORY", "GPU USE", "LABELS"}};
  for (const v1::WorkerStatus& worker : workers.workers()) {
    rows.push_back({worker.id(), worker.state(), worker.job_id(), worker.phase(),
                    FormatDevices(worker), FormatBytes(worker.device().memory_bytes()),
                    FormatUsage(worker.gpu_usage()), FormatPairs(worker.labels())});
  }
  const std::string reasons =
      FormatPlainReasons(workers) +
      FormatReasons(workers, "No built-in models on ",
                    [](const v1::WorkerStatus& worker) { return worker.builtin_refusal(); });
  return FormatTable(std::move(rows)) + (reasons.empty() ? "" : "\n" + reasons);
}

std::string FormatPlainReasons(const v1::ListWorkersResponse& workers) {
  return FormatReasons(workers, "The plain GPU path on ", [](const v1::WorkerStatus& worker) {
    return worker.device().plain_reason();
  });
}

std::string FormatEntry(const v1::LogEntry& entry) {
  return absl::StrCat(FormatTime(entry.time()), "  ", Printable(DescribeEntry(entry), 4000), "\n");
}

std::string FormatEntry(const v1::AuditEntry& entry) {
  const uint64_t further = entry.further_refusals();
  const std::string text = absl::StrCat(
      entry.actor().empty() ? "(unknown)" : entry.actor(), entry.refused() ? " was refused " : " ",
      entry.action(), entry.subject().empty() ? "" : " ", entry.subject(),
      entry.detail().empty() ? "" : ": ", entry.detail(),
      further == 0 ? "" : absl::StrCat(" (and ", further, " refusals that came too fast to list)"));
  return absl::StrCat(FormatTime(entry.time()), "  ", Printable(text, 4000), "\n");
}

std::string FormatActivity(const v1::JobStatus& status) {
  if (!status.waiting_for().empty()) {
    return absl::StrCat("waiting for ", Printable(status.waiting_for()),
                        status.queue_position() > 1 ? " (queue " + FormatQueue(status) + ")" : "");
  }
  if (status.state() != v1::JOB_STATE_RUNNING) return StateName(status.state());
  std::map<std::string, std::pair<int, double>> phases;
  for (const v1::JobWorker& worker : status.workers()) {
    if (worker.phase() == "left") continue;
    ++phases[worker.phase()].first;
    phases[worker.phase()].second += worker.progress();
  }
  std::vector<std::string> parts;
  for (const auto& [phase, tally] : phases) {
    const auto [workers, progress] = tally;
    parts.push_back(absl::StrCat(workers, " ", phase));
    if (progress > 0) absl::StrAppendFormat(&parts.back(), " (%.0f%%)", 100 * progress / workers);
  }
  const std::string pace = FormatPace(status);
  return absl::StrCat(FormatRound(status, " of "),
                      status.total_rounds() == 0 ? "" : " " + status.round_unit() + "s", " done",
                      pace.empty() ? "" : ", " + pace, "; workers: ", absl::StrJoin(parts, ", "));
}

}  // namespace regatta
