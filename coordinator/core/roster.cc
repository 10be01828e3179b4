#include "coordinator/core/roster.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr size_t kMaxBarred = 1000;
constexpr absl::Duration kFirstBar = absl::Seconds(30);
// The second try comes at once, as a trainer that was killed needs no more. The third waits.
constexpr absl::Duration kRestBeforeLastTry = absl::Seconds(2);
// A shortage is waited out for 1, 2, 4, 8 and 16 s, unless `timeouts.stall` is shorter.
constexpr int kMostShortages = 5;
// A job that kills whole workers, as by running out of memory in a container, must fail too. So
// workers that are lost this early in a task are counted.
constexpr absl::Duration kEarlyInTask = absl::Minutes(5);
constexpr uint32_t kFewestFatalLosses = 10;

}  // namespace

Roster::Roster(Plan plan, const std::optional<Progress>& remembered)
    : plan_(std::move(plan)), memory_(SeatsOf(plan_.job()) + 16) {
  const v1::Workers& workers = plan_.job().workers();
  owners_.assign(workers.ids().begin(), workers.ids().end());
  if (remembered) {
    for (const v1::JobWorker& worker : remembered->workers()) {
      tallies_[worker.id()] = {.report = worker, .departure = ++departures_};
    }
    if (plan_.has_owners) owners_.assign(remembered->owners().begin(), remembered->owners().end());
    fingerprints_.assign(remembered->fingerprints().begin(), remembered->fingerprints().end());
  }
  if (plan_.has_owners) owners_.resize(workers.count());
  if (IsLocal(plan_.job())) fingerprints_.resize(workers.count());
}

std::vector<uint32_t> Roster::OpenSlots() const {
  std::vector<uint32_t> open;
  for (uint32_t slot = 0; slot < SeatsOf(plan_.job()); ++slot) {
    if (!members_.contains(slot)) open.push_back(slot);
  }
  return open;
}

void Roster::Seat(uint32_t slot, const v1::WorkerInfo& worker, const std::string& device) {
  Member& member = members_[slot];
  member.id = worker.id();
  member.incarnation = worker.incarnation();
  member.slot = slot;
  Tally& tally = tallies_[worker.id()];
  tally.report.set_id(worker.id());
  tally.report.set_device(device);
  tally.departure = 0;
  // If this incarnation counted as lost, it was only cut off.
  lost_.erase(worker.incarnation());
}

void Roster::Unseat(uint32_t slot) {
  tallies_[members_.at(slot).id].departure = ++departures_;
  members_.erase(slot);
  while (tallies_.size() > members_.size() + memory_) {
    // Zero, for a seated worker, wraps around to the largest value.
    tallies_.erase(std::ranges::min_element(
        tallies_, {}, [](const auto& entry) { return entry.second.departure - 1; }));
  }
}

void Roster::Admit(Member& member, const v1::DataSummary& data) {
  member.data = data;
  if (plan_.has_owners) owners_[member.slot] = member.id;
  if (IsLocal(plan_.job())) fingerprints_[member.slot] = data.fingerprint();
}

uint32_t Roster::FingerprintOf(uint32_t slot, const Progress& latest) const {
  if (slot >= fingerprints_.size()) return 0;
  if (plan_.job().has_privacy()) {
    // A private job does not count each site's samples, so go by the rounds that the site missed.
    const auto index = static_cast<int>(slot);
    const uint64_t missed = index < latest.omissions_size() ? latest.omissions(index) : 0;
    return latest.round() > missed ? fingerprints_[slot] : 0;
  }
  const auto owner = std::ranges::find(latest.workers(), owners_[slot], &v1::JobWorker::id);
  // Until it has trained, a site may still correct its data.
  return owner != latest.workers().end() && owner->samples() > 0 ? fingerprints_[slot] : 0;
}

void Roster::NameShards(Progress& progress) const {
  progress.mutable_owners()->Assign(owners_.begin(), owners_.end());
  progress.mutable_fingerprints()->Assign(fingerprints_.begin(), fingerprints_.end());
}

bool Roster::RestForShortage(Member& member) {
  const absl::Duration rest = absl::Seconds(1 << member.shortages);
  if (member.shortages == kMostShortages || 2 * rest > FromProto(plan_.job().timeouts().stall()))
    return false;
  ++member.shortages;
  member.rest = rest;
  return true;
}

// Whether the fault seems to be this worker's rather than the job's.
bool Roster::CanSpare(const Member& member, bool permanent, bool begun) const {
  const bool others_work = std::ranges::any_of(members_, [&](const auto& entry) {
    return entry.first != member.slot && entry.second.strikes == 0;
  });
  const bool enough_remain = size() > plan_.job().workers().min();
  if (!permanent) return others_work && enough_remain;
  // Bad data on a first member is the job's fault. On a later one, it ends the job only if the job
  // needs that very worker.
  const bool replaceable = owners_.empty() || owners_[member.slot].empty();
  return others_work && begun && (enough_remain || replaceable);
}

Roster::Penalty Roster::Strike(Member& member, const std::string& error, bool permanent,
                               bool begun) {
  NoteError(member.id, error);
  const bool out = ++member.strikes >= kMaxTries || permanent;
  if (member.strikes == kMaxTries - 1) member.rest = kRestBeforeLastTry;
  if (!out) return Penalty::kTryAgain;
  if (!CanSpare(member, permanent, begun)) return Penalty::kFailJob;
  Bar(member, "was dropped from the job until it restarts: " + error);
  if (plan_.mesh && !permanent) {
    if (passing_bars_.size() >= kMaxBarred) passing_bars_.erase(passing_bars_.begin());
    PassingBar& bar = passing_bars_[member.incarnation];
    bar = {std::max(kFirstBar, 2 * bar.length), std::nullopt};
  }
  return Penalty::kDropWorker;
}

void Roster::Bar(const Member& member, std::string why) {
  if (barred_.size() >= kMaxBarred) barred_.erase(barred_.begin());
  barred_[member.incarnation] = std::move(why);
  // The end of an earlier bar must not lift this one.
  if (const auto earlier = passing_bars_.find(member.incarnation); earlier != passing_bars_.end())
    earlier->second.until = absl::InfiniteFuture();
}

void Roster::EndWaits(absl::Time now) {
  for (auto& [slot, member] : members_) {
    if (!member.resting()) continue;
    member.rest_ends = member.rest_ends.value_or(now + member.rest);
    if (now < *member.rest_ends) continue;
    member.rest = absl::ZeroDuration();
    member.rest_ends.reset();
  }
  for (auto& [incarnation, bar] : passing_bars_) {
    const absl::Time until = bar.until.value_or(now + bar.length);
    bar.until = now < until ? until : absl::InfiniteFuture();
    if (now >= until) barred_.erase(incarnation);
  }
}

bool Roster::has_passing_bars() const {
  return std::ranges::any_of(passing_bars_, [](const auto& entry) {
    return entry.second.until != absl::InfiniteFuture();
  });
}

void Roster::Pardon() {
  barred_.clear();
  NoteAdvance();
}

void Roster::Observe(uint32_t slot, const std::string& job_id, const v1::Member& pulse) {
  Member& member = members_.at(slot);
  member.claimed_generation = pulse.claim().job_id() == job_id ? pulse.claim().generation() : 0;
  member.trained = pulse.phase() == "training" ? pulse.progress() : 0;
  const bool working =
      member.task && (pulse.phase() == "training" || pulse.phase() == "evaluating");
  // A round may take hours, and the job advances meanwhile.
  if (working && pulse.progress() > furthest_in_task_[slot]) {
    furthest_in_task_[slot] = pulse.progress();
    lost_.clear();
  }
}

void Roster::NoteDeparture(const Member& member, absl::Time now) {
  if (member.task && !member.draining && now - member.task_start < kEarlyInTask)
    lost_.insert(member.incarnation);
}

void Roster::NoteAdvance() {
  lost_.clear();
  furthest_in_task_.clear();
}

// One lost worker says nothing about the job, so this limit is wider than for failed tasks.
absl::Status Roster::CheckLosses() const {
  if (lost_.size() < std::max(kFewestFatalLosses, kMaxTries * SeatsOf(plan_.job())))
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(lost_.size(),
                   " workers in a row were lost soon after starting a task, while no worker got "
                   "any further. If they ran out of memory, lower micro_batch_size or use fsdp."));
}

void Roster::Give(Member& member, v1::Task task) {
  const TaskKey key(task.ref().generation(), task.ref().number());
  slot_of_.erase(std::exchange(task_in_[member.slot], key));
  slot_of_[key] = member.slot;
  member.task = std::move(task);
}

std::optional<uint32_t> Roster::SlotAt(const v1::TaskRef& ref) const {
  const auto slot = slot_of_.find({ref.generation(), ref.number()});
  if (slot == slot_of_.end() || !members_.contains(slot->second)) return std::nullopt;
  const std::optional<v1::Task>& task = members_.at(slot->second).task;
  return task && SameTask(task->ref(), ref) ? std::optional(slot->second) : std::nullopt;
}

std::vector<Member*> Roster::Available() {
  std::vector<Member*> available;
  for (auto& [slot, member] : members_) {
    if (member.available()) available.push_back(&member);
  }
  std::ranges::stable_sort(available, std::greater(), [this](Member* m) { return Speed(m->id); });
  return available;
}

double Roster::Speed(const std::string& id) const {
  const auto tally = tallies_.find(id);
  return tally == tallies_.end() ? 0 : tally->second.report.samples_per_second();
}

std::string Roster::DeviceOf(const std::string& id) const {
  const auto tally = tallies_.find(id);
  return tally == tallies_.end() ? "" : tally->second.report.device();
}

absl::Time Roster::MeasuredAt(const std::string& id) const { return tallies_.at(id).measured; }

void Roster::Measure(const std::string& id, double speed, double weight, absl::Time now) {
  Tally& tally = tallies_.at(id);
  const double before = tally.report.samples_per_second();
  tally.report.set_samples_per_second(before == 0 ? speed : before + weight * (speed - before));
  tally.measured = now;
}

void Roster::NoteError(const std::string& id, const std::string& error) {
  tallies_.at(id).report.set_last_error(error);
}

void Roster::NotePrecision(const std::string& id, const std::string& precision) {
  tallies_.at(id).report.set_precision(precision);
}

std::vector<v1::JobWorker> Roster::Report(const std::optional<Progress>& progress) const {
  std::map<std::string_view, const v1::JobWorker*> committed;
  if (progress) {
    for (const v1::JobWorker& worker : progress->workers()) committed[worker.id()] = &worker;
  }
  std::vector<v1::JobWorker> workers;
  for (const auto& [id, tally] : tallies_) {
    v1::JobWorker& worker = workers.emplace_back(tally.report);
    const auto found = committed.find(id);
    const v1::JobWorker& figures =
        found == committed.end() ? v1::JobWorker::default_instance() : *found->second;
    worker.set_samples(figures.samples());
    worker.set_idle_seconds(figures.idle_seconds());
    worker.set_phase("left");
  }
  return workers;
}

}  // namespace regatta
