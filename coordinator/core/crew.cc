#include "coordinator/core/crew.h"

#include <algorithm>

#include "common/job/traits.h"

namespace regatta {

Crew::Crew(uint32_t slots, const std::optional<Progress>& remembered) : memory_(slots + 16) {
  if (!remembered) return;
  for (const v1::JobWorker& worker : remembered->workers()) {
    tallies_[worker.id()] = {.report = worker, .departure = ++departures_};
  }
}

void Crew::Seat(uint32_t slot, const v1::WorkerInfo& worker, const std::string& device) {
  Member& member = members_[slot];
  member.id = worker.id();
  member.incarnation = worker.incarnation();
  member.slot = slot;
  Tally& tally = tallies_[worker.id()];
  tally.report.set_id(worker.id());
  tally.report.set_device(device);
  tally.departure = 0;
}

void Crew::Unseat(uint32_t slot) {
  tallies_[members_.at(slot).id].departure = ++departures_;
  members_.erase(slot);
  while (tallies_.size() > members_.size() + memory_) {
    // Zero, for a seated worker, wraps around to the largest value.
    tallies_.erase(std::ranges::min_element(
        tallies_, {}, [](const auto& entry) { return entry.second.departure - 1; }));
  }
}

void Crew::Give(Member& member, v1::Task task) {
  const TaskKey key(task.ref().generation(), task.ref().number());
  slot_of_.erase(std::exchange(task_in_[member.slot], key));
  slot_of_[key] = member.slot;
  member.task = std::move(task);
}

std::optional<uint32_t> Crew::SlotAt(const v1::TaskRef& ref) const {
  const auto slot = slot_of_.find({ref.generation(), ref.number()});
  if (slot == slot_of_.end() || !members_.contains(slot->second)) return std::nullopt;
  const std::optional<v1::Task>& task = members_.at(slot->second).task;
  return task && SameTask(task->ref(), ref) ? std::optional(slot->second) : std::nullopt;
}

std::vector<Member*> Crew::Available() {
  std::vector<Member*> available;
  for (auto& [slot, member] : members_) {
    if (member.available()) available.push_back(&member);
  }
  std::ranges::stable_sort(available, std::greater(), [this](Member* m) { return Speed(m->id); });
  return available;
}

double Crew::Speed(const std::string& id) const {
  const auto tally = tallies_.find(id);
  return tally == tallies_.end() ? 0 : tally->second.report.samples_per_second();
}

std::string Crew::DeviceOf(const std::string& id) const {
  const auto tally = tallies_.find(id);
  return tally == tallies_.end() ? "" : tally->second.report.device();
}

absl::Time Crew::MeasuredAt(const std::string& id) const { return tallies_.at(id).measured; }

void Crew::Measure(const std::string& id, double speed, double weight, absl::Time now) {
  Tally& tally = tallies_.at(id);
  const double before = tally.report.samples_per_second();
  tally.report.set_samples_per_second(before == 0 ? speed : before + weight * (speed - before));
  tally.measured = now;
}

void Crew::NoteError(const std::string& id, const std::string& error) {
  tallies_.at(id).report.set_last_error(error);
}

void Crew::NotePrecision(const std::string& id, const std::string& precision) {
  tallies_.at(id).report.set_precision(precision);
}

std::vector<v1::JobWorker> Crew::Report(const std::optional<Progress>& progress) const {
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
