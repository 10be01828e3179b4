// The part of Job that answers workers.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/agreement.h"
#include "common/job/traits.h"
#include "common/tensor/stream.h"
#include "coordinator/core/clients.h"
#include "coordinator/core/job.h"

namespace regatta {
namespace {

constexpr size_t kMaxOutputLines = 200;
// Far above any real data set, and low enough that sums and products of them cannot overflow.
constexpr uint64_t kMaxSamples = uint64_t{1} << 40;
constexpr int kMaxSampleDimensions = 16;
constexpr int kMaxNotes = 32;
constexpr uint32_t kMaxSchedulers = 256;
// Likewise far above any real one, and low enough that a sum of weights stays finite.
constexpr double kMaxWeightPerSample = 1e200;

absl::Status Stale(const v1::TaskRef& ref) {
  return Refusal(Rejection::kStale, absl::StrCat("task ", ref.number(), " of generation ",
                                                 ref.generation(), " is no longer wanted."));
}

// What only the user's own code reports.
absl::Status CheckOwnFigures(const v1::Task& task, const v1::TaskResult& result) {
  if (const absl::Status fit = CheckMetrics(result); !fit.ok())
    return Refusal(Rejection::kInvalid, fit.message());
  if (!task.has_train()) return absl::OkStatus();
  for (const auto& [name, sum] : result.metrics()) {
    if (!IsMean(sum)) return Refusal(Rejection::kInvalid, "a training figure must be a mean.");
    if (name == kLossMetric && !std::isfinite(sum.sum()))
      return Refusal(Rejection::kNonFinite, "its loss is NaN or infinite.");
  }
  const double weight = result.weight_per_sample();
  if (std::isnan(weight) || weight < 0 || weight > kMaxWeightPerSample)
    return Refusal(Rejection::kInvalid, "its weight is negative or not finite.");
  // The bound on each keeps that of their union too.
  if (std::cmp_greater(result.batch_schedulers_size(), kMaxSchedulers) ||
      std::ranges::any_of(result.batch_schedulers(),
                          [](uint32_t i) { return i >= kMaxSchedulers; })) {
    return Refusal(Rejection::kInvalid, absl::StrCat("a scheduler must be among the first ",
                                                     kMaxSchedulers, " attached objects."));
  }
  return absl::OkStatus();
}

absl::Status CheckResult(const v1::JobSpec& spec, const v1::Task& task,
                         const v1::TaskResult& result, bool has_tensors) {
  if (!task.finish().main() &&
      has_tensors != (task.has_initialize() || (task.has_train() && result.samples() > 0))) {
    return Refusal(Rejection::kInvalid,
                   has_tensors ? "it should not carry tensors." : "it carries no tensors.");
  }
  if (task.has_train() && !std::isfinite(result.loss_sum())) {
    return Refusal(Rejection::kNonFinite, "its loss is NaN or infinite.");
  }
  const v1::DataSummary& data = result.data();
  if (std::max({result.samples(), data.train_samples(), data.test_samples()}) > kMaxSamples ||
      data.shape_size() > kMaxSampleDimensions || data.ByteSizeLong() > kMaxSummaryBytes ||
      data.notes_size() > kMaxNotes ||
      result.correct() > result.samples() * LabelsPerSample(spec) ||
      !std::isfinite(result.samples_per_second())) {
    return Refusal(Rejection::kInvalid, "its figures are impossible.");
  }
  RETURN_IF_ERROR(CheckOwnFigures(task, result));
  return CheckScores(spec, task, result);
}

}  // namespace

void Job::Assign(Member& member, v1::Task task, absl::Time now) {
  v1::TaskRef& ref = *task.mutable_ref();
  ref.set_job_id(id());
  ref.set_generation(record_.generation());
  ref.set_generation_id(generation_id());
  ref.set_number(++tasks_made_);
  if (task.has_train() && progress_) {
    const auto& workers = progress_->workers();
    const auto worker = std::ranges::lower_bound(workers, member.id, {}, &v1::JobWorker::id);
    if (worker != workers.end() && worker->id() == member.id) {
      task.mutable_train()->set_committed_samples(worker->samples());
    }
  }
  if (const std::optional<uint32_t> holder =
          progress_ ? StateHolder(spec(), *progress_, task, member.slot) : std::nullopt;
      holder && progress_) {
    NamePrivateStates(*progress_, *holder, task);
    if (task.has_train() && !task.private_states().empty())
      absl::StrAppend(task.mutable_train()->mutable_resume_key(), "/",
                      *task.private_states().rbegin());
  }
  if (IsScript(spec()) && progress_) *task.mutable_eval_metrics() = progress_->eval().metrics();
  crew_.Give(member, std::move(task));
  member.task_start = now;
}

v1::Assignment Job::AssignmentOf(uint32_t slot) const {
  v1::Assignment assignment;
  assignment.set_job_id(id());
  assignment.set_generation(record_.generation());
  *assignment.mutable_job() = spec();
  assignment.set_slot(slot);
  assignment.set_draining(crew_.members().at(slot).draining);
  assignment.set_quorum_key(record_.quorum_key());
  *assignment.mutable_generation_ids() = record_.generation_ids();
  assignment.set_main(slot == crew_.members().begin()->first);
  assignment.set_pausing(stopping());
  assignment.set_fingerprint(FingerprintOf(slot));
  if (data_) *assignment.mutable_data() = *data_;
  if (const auto& task = crew_.members().at(slot).task) *assignment.mutable_task() = *task;
  return assignment;
}

Member* Job::HolderOf(const v1::TaskRef& ref) {
  const std::optional<uint32_t> slot = crew_.SlotAt(ref);
  return slot ? &crew_.members().at(*slot) : nullptr;
}

absl::StatusOr<std::string> Job::OwnerOf(const v1::TaskRef& ref) const {
  if (const std::optional<uint32_t> slot = crew_.SlotAt(ref)) return crew_.members().at(*slot).id;
  for (const auto& [slot, member] : crew_.members()) {
    if (SameTask(member.overtaken, ref)) return member.id;
  }
  if (std::pair(ref.generation(), ref.number()) > std::pair(record_.generation(), tasks_made_))
    return Stale(ref);
  return "";
}

absl::StatusOr<v1::Task> Job::FindTask(const v1::TaskRef& ref) {
  const Member* member = HolderOf(ref);
  if (member == nullptr || !member->task) return Stale(ref);
  return *member->task;
}

absl::StatusOr<v1::LeaseResponse> Job::Lease(const v1::LeaseRequest& request, absl::Time now) {
  ASSIGN_OR_RETURN(const v1::Task task, FindTask(request.ref()));
  if (!task.has_train()) return absl::InvalidArgumentError("only training has leases.");
  return stage_->Lease(crew_, *HolderOf(request.ref()), request.sequence(), now);
}

void Job::Remember(const v1::TaskRef& ref, const absl::Status& status) {
  answers_.push_back({ref, status});
  if (answers_.size() > size_t{4} * spec().workers().count() + 16) answers_.pop_front();
}

void Job::Count(const absl::Status& refusal, absl::Time now) {
  const Rejection rejection = RejectionOf(refusal).value_or(Rejection::kInvalid);
  ++(*record_.mutable_rejected_updates())[RejectionName(rejection)];
  save_at_ = std::min(save_at_, now + kRetryPeriod);
}

std::optional<absl::Status> Job::Screen(const v1::TaskRef& ref, absl::Time now) {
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

absl::Status Job::Accept(const v1::TaskResult& result, Upload upload, absl::Time now) {
  if (std::optional<absl::Status> answer = Screen(result.ref(), now)) return *answer;
  ASSIGN_OR_RETURN(const v1::Task task, FindTask(result.ref()));
  Member& member = *HolderOf(result.ref());
  absl::Status verdict = CheckResult(spec(), task, result, upload != nullptr);
  if (verdict.ok() && !task.has_describe()) {
    verdict = stage_->Complete(member, {.worker = member.id,
                                        .incarnation = member.incarnation,
                                        .result = result,
                                        .upload = std::move(upload),
                                        .busy = now - member.task_start,
                                        .ranges = {}});
  }
  if (!verdict.ok()) return Reject(result.ref(), verdict, now);
  Remember(result.ref(), absl::OkStatus());
  if (task.has_describe()) {
    AcceptData(member, result.data());
    return absl::OkStatus();
  }
  member.task.reset();
  member.strikes = member.shortages = 0;
  NoteAdvance();
  if (task.has_train() && result.samples_per_second() > 0) {
    crew_.NotePrecision(member.id, Printable(result.precision(), 16));
    // Under `balanced`, leases have measured it already.
    if (!IsBalanced(spec())) crew_.Measure(member.id, result.samples_per_second(), 1, now);
  }
  return absl::OkStatus();
}

uint32_t Job::FingerprintOf(uint32_t slot) const {
  if (!progress_ || slot >= fingerprints_.size()) return 0;
  const auto& workers = (live_ ? *live_ : *progress_).workers();
  const auto owner = std::ranges::find(workers, owners_[slot], &v1::JobWorker::id);
  // Until then, a site may still correct its data.
  return owner != workers.end() && owner->samples() > 0 ? fingerprints_[slot] : 0;
}

void Job::AcceptData(Member& member, const v1::DataSummary& data) {
  absl::Status fit = data_ ? CheckAgreement(spec(), *data_, data) : absl::OkStatus();
  fit.Update(CheckSameData(FingerprintOf(member.slot), data.fingerprint()));
  if (!fit.ok()) return Fail(member, std::string(fit.message()), /*permanent=*/true);
  member.task.reset();
  member.strikes = member.shortages = 0;
  member.data = data;
  if (data_) {
    for (const std::string& note : FurtherNotes(*data_, data)) Note("data", member.id, note);
  }
  if (HasOwners(spec())) owners_[member.slot] = member.id;
  if (IsLocal(spec())) fingerprints_[member.slot] = data.fingerprint();
  if (data.evaluation_withheld() &&
      std::cmp_less(record_.evaluation_withheld_size(), spec().workers().count()) &&
      std::ranges::count(record_.evaluation_withheld(), member.id) == 0) {
    record_.add_evaluation_withheld(member.id);
    Note(
        "withheld", member.id,
        "it has fewer test or validation rows than its --min-rows, so it sends no figures of them");
    Save();
  }
}

absl::Status Job::Reject(const v1::TaskRef& ref, const absl::Status& refusal, absl::Time now) {
  Count(refusal, now);
  Member* member = HolderOf(ref);
  if (member == nullptr) return refusal;
  std::string error = absl::StrCat("its update was rejected: ", refusal.message());
  if (RejectionOf(refusal) == Rejection::kNonFinite) error += " A lower learning rate may help.";
  if (absl::IsDataLoss(refusal)) {
    Note("rejected", member->id, error);
  } else {
    Remember(ref, refusal);
    Fail(*member, error, /*permanent=*/false);
  }
  return refusal;
}

void Job::OnOutput(const std::string& worker, const std::vector<std::string>& lines) {
  if (!crew_.Knows(worker)) return;
  AppendLog log;
  for (size_t i = 0; i < std::min(lines.size(), kMaxOutputLines); ++i) {
    log.entries.push_back(Entry(kOutputKind, worker, Printable(lines[i])));
  }
  Send(std::move(log));
}

}  // namespace regatta
