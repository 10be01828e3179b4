#include "coordinator/core/scheduler.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

// However short its join timeout, a running job waits this long for lost workers to restart.
constexpr absl::Duration kLeastPatience = absl::Seconds(10);

using Seats = std::map<uint32_t, const v1::WorkerInfo*>;

template <typename Predicate>
Workers Select(const std::vector<Offer>& offers, Predicate wanted) {
  Workers workers;
  for (const Offer& offer : offers) {
    if (wanted(offer)) workers.push_back(offer.worker);
  }
  return workers;
}

void Remove(const Seats& seats, Workers& workers) {
  std::set<const v1::WorkerInfo*> taken;
  for (const auto& [slot, worker] : seats) taken.insert(worker);
  std::erase_if(workers, [&](const v1::WorkerInfo* worker) { return taken.contains(worker); });
}

Seats SeatsFor(const Job& job, const Workers& offered, const Workers& everyone) {
  if (offered.empty() || job.roster().size() == SeatsOf(job.spec())) return {};
  const Demand demand = job.roster().demand();
  const Standing standing{.least_workers = job.least_workers(),
                          .begun = job.progress().has_value(),
                          .staffed = job.roster().size() > 0};
  return Match(demand, job.roster().OpenSlots(), WorthSeating(demand, standing, offered, everyone));
}

Workers Everyone(const std::vector<Offer>& offers) {
  return Select(offers, [](const Offer&) { return true; });
}

void Seat(Job& job, const Seats& seats, Workers& free) {
  for (const auto& [slot, worker] : seats) job.Seat(slot, *worker);
  Remove(seats, free);
}

bool IsShort(const Job& job) { return job.roster().size() < job.least_workers(); }
absl::Duration JoinTimeout(const Job& job) { return FromProto(job.spec().timeouts().join()); }

absl::Time SinceOrNow(const std::map<std::string, absl::Time>& since, const Job& job,
                      absl::Time now) {
  const auto found = since.find(job.id());
  return found == since.end() ? now : found->second;
}

std::vector<uint64_t> IncarnationsOf(const Workers& workers) {
  std::vector<uint64_t> incarnations;
  for (const v1::WorkerInfo* worker : workers) incarnations.push_back(worker->incarnation());
  return incarnations;
}

}  // namespace

// Two jobs that each hold too few workers would otherwise wait for each other for ever.
void Scheduler::RequeueStarved(const std::vector<Job*>& running, size_t queued, absl::Time now) {
  const size_t waiting =
      queued + std::ranges::count_if(running, [](const Job* job) { return IsShort(*job); });
  std::map<std::string, absl::Time> still_short;
  for (Job* job : running) {
    if (!IsShort(*job)) continue;
    const absl::Time since = still_short[job->id()] = SinceOrNow(short_since_, *job, now);
    if (waiting > 1 && now - since >= std::max(JoinTimeout(*job), kLeastPatience)) job->Requeue();
  }
  short_since_ = std::move(still_short);
}

std::vector<Job*> Scheduler::Place(std::vector<Job*> running, JobQueue& queue,
                                   const std::vector<Offer>& offers, absl::Time now) {
  Workers free = Select(offers, [](const Offer& offer) { return !offer.seated; });
  const Workers everyone = Everyone(offers);
  if (!free.empty())
    std::ranges::sort(running, {}, [](const Job* job) { return JobQueue::RankOf(*job); });
  for (Job* job : running) {
    for (const Offer& offer : offers) {
      if (offer.seated || offer.last_job != job->id()) continue;
      // In its old slot, a worker can go on from its snapshot.
      Seats seats;
      if (offer.last_slot < SeatsOf(job->spec()) &&
          !job->roster().members().contains(offer.last_slot)) {
        seats = Match(job->roster().demand(), {offer.last_slot}, {offer.worker});
      }
      Seat(*job, seats.empty() ? SeatsFor(*job, {offer.worker}, everyone) : seats, free);
    }
  }
  for (Job* job : running) {
    if (!job->stopping()) Seat(*job, SeatsFor(*job, free, everyone), free);
  }
  std::vector<Job*> started = StartQueued(queue, std::move(free), everyone, now);
  RequeueStarved(running, queue.size() - started.size(), now);
  return started;
}

std::vector<Job*> Scheduler::StartQueued(JobQueue& queue, Workers free, const Workers& everyone,
                                         absl::Time now) {
  Outlook outlook{queue.revision(), IncarnationsOf(free), IncarnationsOf(everyone)};
  if (outlook == outlook_ && now < next_timeout_) return {};
  if (outlook.free != outlook_.free || outlook.everyone != outlook_.everyone) queue.Reconsider();
  outlook_ = std::move(outlook);
  next_timeout_ = absl::InfiniteFuture();
  std::vector<Job*> started;
  std::map<std::string, absl::Time> still_startable;
  const Workers all_free = free;
  std::vector<const Job*> unsuited;
  for (Job* job : queue.candidates()) {
    if (free.empty()) break;
    const Seats seats = SeatsFor(*job, free, everyone);
    if (seats.empty()) {
      if (free.size() == all_free.size() || SeatsFor(*job, all_free, everyone).empty())
        unsuited.push_back(job);
      continue;
    }
    const absl::Time since = SinceOrNow(startable_since_, *job, now);
    const bool enough = seats.size() >= job->least_workers();
    if (seats.size() == SeatsOf(job->spec()) ||
        (enough && (job->progress() || now - since >= JoinTimeout(*job)))) {
      job->Start();
      Seat(*job, seats, free);
      started.push_back(job);
    } else if (enough) {
      still_startable[job->id()] = since;
      next_timeout_ = std::min(next_timeout_, since + JoinTimeout(*job));
      Remove(seats, free);
    } else if (SeatsFor(*job, everyone, everyone).size() >= job->least_workers()) {
      Remove(seats, free);
    }
  }
  for (const Job* job : unsuited) queue.SetAside(*job);
  startable_since_ = std::move(still_startable);
  return started;
}

std::string Scheduler::Explain(const Job& job, const std::vector<Offer>& offers,
                               absl::Time now) const {
  std::set<uint64_t> own;
  for (const auto& [slot, member] : job.roster().members()) own.insert(member.incarnation);
  Workers others = Select(
      offers, [&](const Offer& offer) { return !own.contains(offer.worker->incarnation()); });
  const Seats possible = SeatsFor(job, others, Everyone(offers));
  Remove(possible, others);
  std::vector<uint32_t> open = job.roster().OpenSlots();
  std::erase_if(open, [&](uint32_t slot) { return possible.contains(slot); });

  const uint32_t least = job.least_workers();
  if (offers.empty()) {
    return Counted(least, "worker") + ", and none is connected. Start one with `worker`";
  }
  const size_t reachable = own.size() + possible.size();
  if (reachable < least) {
    return absl::StrFormat("%s (it needs %d, and %d can run it): %s",
                           Counted(least - reachable, "more worker"), least, reachable,
                           ExplainShortage(job.roster().demand(), open, others));
  }
  if (!job.queued() || !startable_since_.contains(job.id())) {
    return "other jobs to free their workers";
  }
  const absl::Duration left = startable_since_.at(job.id()) + JoinTimeout(job) - now;
  return absl::StrCat(
      "all ", SeatsOf(job.spec()), " workers, or else ",
      absl::FormatDuration(absl::Ceil(left, absl::Seconds(1))), " to pass",
      open.empty() ? "" : ": " + ExplainShortage(job.roster().demand(), open, others));
}

}  // namespace regatta
