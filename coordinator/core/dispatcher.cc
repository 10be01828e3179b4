#include "coordinator/core/dispatcher.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/tensor/stream.h"
#include "coordinator/core/clients.h"

namespace regatta {
namespace {

absl::Status Stale(const v1::TaskRef& ref) {
  return Refusal(Rejection::kStale, absl::StrCat("task ", ref.number(), " of generation ",
                                                 ref.generation(), " is no longer wanted."));
}

void AddStoredFacts(const Plan& plan, const Progress& stored, const Member& member,
                    v1::Task& task) {
  if (task.has_train()) {
    const auto& workers = stored.workers();
    const auto worker = std::ranges::lower_bound(workers, member.id, {}, &v1::JobWorker::id);
    if (worker != workers.end() && worker->id() == member.id) {
      task.mutable_train()->set_committed_samples(worker->samples());
    }
  }
  if (const std::optional<uint32_t> holder = StateHolder(plan, stored, task, member.slot)) {
    NamePrivateStates(stored, *holder, task);
    if (task.has_train() && !task.private_states().empty())
      absl::StrAppend(task.mutable_train()->mutable_resume_key(), "/",
                      *task.private_states().rbegin());
  }
  if (IsScript(plan.job())) *task.mutable_eval_metrics() = stored.eval().metrics();
}

}  // namespace

void Dispatcher::Assign(Member& member, v1::Task task, absl::Time now) {
  v1::TaskRef& ref = *task.mutable_ref();
  ref.set_job_id(journal_.record().id());
  ref.set_generation(journal_.generation());
  ref.set_generation_id(journal_.generation_id());
  ref.set_number(++tasks_made_);
  if (const std::optional<Progress>& stored = journal_.progress())
    AddStoredFacts(journal_.plan(), *stored, member, task);
  if (const uint32_t revision = journal_.record().revision(); revision > 0 && task.has_train())
    absl::StrAppend(task.mutable_train()->mutable_resume_key(), "/revision ", revision);
  roster_.Give(member, std::move(task));
  member.task_start = now;
}

void Dispatcher::RecallAll() {
  for (auto& [slot, member] : roster_.members()) {
    if (member.task && member.task->has_replicate()) member.overtaken = member.task->ref();
    member.task.reset();
  }
  tasks_made_ = 0;
}

Member* Dispatcher::HolderOf(const v1::TaskRef& ref) const {
  const std::optional<uint32_t> slot = roster_.SlotAt(ref);
  return slot ? &roster_.members().at(*slot) : nullptr;
}

absl::StatusOr<v1::Task> Dispatcher::Find(const v1::TaskRef& ref) const {
  const Member* member = HolderOf(ref);
  if (member == nullptr || !member->task) return Stale(ref);
  return *member->task;
}

absl::StatusOr<std::string> Dispatcher::OwnerOf(const v1::TaskRef& ref) const {
  if (const Member* holder = HolderOf(ref)) return holder->id;
  for (const auto& [slot, member] : roster_.members()) {
    if (SameTask(member.overtaken, ref)) return member.id;
  }
  if (std::pair(ref.generation(), ref.number()) > std::pair(journal_.generation(), tasks_made_))
    return Stale(ref);
  return "";
}

void Dispatcher::Remember(const v1::TaskRef& ref, const absl::Status& answer) {
  answers_.push_back({ref, answer});
  if (answers_.size() > size_t{4} * journal_.plan().job().workers().count() + 16)
    answers_.pop_front();
}

std::optional<absl::Status> Dispatcher::Screen(const v1::TaskRef& ref, absl::Time now) {
  if (HolderOf(ref) != nullptr) return std::nullopt;
  const auto answer =
      std::ranges::find_if(answers_, [&](const Answer& known) { return SameTask(known.ref, ref); });
  if (answer == answers_.end()) {
    Count(Stale(ref), now);
    return Stale(ref);
  }
  Count(Refusal(Rejection::kRepeated, ""), now);
  return answer->status;
}

void Dispatcher::Count(const absl::Status& refusal, absl::Time now) {
  const Rejection rejection = RejectionOf(refusal).value_or(Rejection::kInvalid);
  ++(*journal_.record().mutable_rejected_updates())[RejectionName(rejection)];
  journal_.SaveSoon(now);
}

}  // namespace regatta
