#include "coordinator/core/timelines.h"

#include <algorithm>
#include <array>

namespace regatta {
namespace {

constexpr size_t kMaxSpans = 500;
constexpr size_t kMaxAbsentWorkers = 32;
constexpr size_t kMaxStoppedJobs = 20;

// The known phases. A worker may report any word, but phases become metric labels, so the rest
// count as "other".
constexpr auto kPhases = std::to_array<std::string_view>(
    {"idle", "starting", "loading", "fetching", "training", "evaluating", "scoring", "sending",
     "joining", "healing", "syncing", "finishing", "failed"});

void Extend(Timelines::Lane& lane, std::string_view word, absl::Time begin, absl::Time end) {
  const auto* known = std::ranges::find(kPhases, word);
  const std::string_view phase = known == kPhases.end() ? "other" : *known;
  lane.totals[phase] += end - begin;
  if (lane.spans.empty() || lane.spans.back().phase != phase || lane.spans.back().end != begin)
    lane.spans.push_back({phase, begin, end});
  lane.spans.back().end = end;
  if (lane.spans.size() > kMaxSpans) lane.spans.pop_front();
}

// Among the entries for which `spare` is true, keeps only the `limit` with the latest `time`.
template <typename Map, typename Spare, typename TimeOf>
void KeepLatest(Map& map, size_t limit, Spare spare, TimeOf time) {
  std::vector<std::pair<absl::Time, std::string>> candidates;
  for (const auto& [key, value] : map) {
    if (spare(value)) candidates.emplace_back(time(value), key);
  }
  std::ranges::sort(candidates);
  for (size_t i = 0; i + limit < candidates.size(); ++i) map.erase(candidates[i].second);
}

}  // namespace

void Timelines::Observe(const std::vector<Sighting>& sightings, absl::Time now) {
  const absl::Time begin = std::min(std::exchange(last_, now), now);
  for (auto& [id, job] : jobs_) job.running = false;
  for (const Sighting& sighting : sightings) {
    Job& job = jobs_[sighting.job_id];
    const bool resumed = job.seen != begin;
    job.seen = now;
    job.running = true;
    for (auto& [id, lane] : job.lanes) {
      lane.present = false;
      lane.excused |= resumed;
    }
    for (const Sighting::Worker& worker : sighting.workers) {
      Lane& lane = job.lanes[worker.id];
      if (lane.totals.empty()) {
        for (const std::string_view phase : kPhases) lane.totals[phase] = absl::ZeroDuration();
      }
      lane.present = true;
      lane.excused = worker.draining;
      Extend(lane, worker.phase, begin, now);
    }
    for (auto& [id, lane] : job.lanes) {
      if (!lane.present && !lane.excused) Extend(lane, "failed", begin, now);
    }
    KeepLatest(
        job.lanes, kMaxAbsentWorkers, [](const Lane& lane) { return !lane.present; },
        [](const Lane& lane) { return lane.spans.back().begin; });
  }
  KeepLatest(
      jobs_, kMaxStoppedJobs, [](const Job& job) { return !job.running; },
      [](const Job& job) { return job.seen; });
}

}  // namespace regatta
