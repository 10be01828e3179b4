#include "coordinator/core/journal.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/evaluation.h"
#include "common/job/privacy_budget.h"
#include "coordinator/core/ledger.h"

namespace regatta {
namespace {

// A worker that has missed more generations than this has nothing worth keeping.
constexpr int kGenerationsRemembered = 16;
constexpr size_t kMaxOutputLines = 200;

}  // namespace

Journal::Journal(JobRecord record, std::optional<Progress> progress, uint64_t seed,
                 std::vector<DiskOp>& outbox)
    : record_(std::move(record)),
      plan_(record_.spec()),
      progress_(std::move(progress)),
      seed_(seed),
      outbox_(outbox) {}

uint64_t Journal::generation_id() const {
  return record_.generation_ids().empty() ? 0 : *record_.generation_ids().rbegin();
}

void Journal::NextGeneration() {
  record_.set_generation(generation() + 1);
  auto& ids = *record_.mutable_generation_ids();
  if (ids.size() == kGenerationsRemembered) ids.erase(ids.begin());
  ids.Add(seed_ + generation());
  storing_ = false;
}

void Journal::Send(decltype(DiskOp::action) action) {
  outbox_.push_back({record_.id(), generation(), std::move(action)});
}

v1::LogEntry Journal::Entry(std::string_view kind, std::string_view worker,
                            std::string_view text) const {
  v1::LogEntry entry;
  entry.set_kind(kind);
  entry.set_worker(worker);
  entry.set_text(text);
  const std::optional<Progress>& reached = latest();
  entry.set_round(reached ? reached->round() : 0);
  return entry;
}

void Journal::Note(std::string_view kind, std::string_view worker, std::string_view text,
                   std::string_view actor) {
  v1::LogEntry entry = Entry(kind, worker, text);
  entry.set_actor(actor);
  Send(AppendLog{{std::move(entry)}});
}

void Journal::NoteOutput(const std::string& worker, const std::vector<std::string>& lines) {
  AppendLog log;
  for (size_t i = 0; i < std::min(lines.size(), kMaxOutputLines); ++i) {
    log.entries.push_back(Entry(kOutputKind, worker, Printable(lines[i])));
  }
  Send(std::move(log));
}

void Journal::Save() {
  save_at_ = absl::InfiniteFuture();
  Send(SaveJob{record_});
}

void Journal::SaveSoon(absl::Time now) { save_at_ = std::min(save_at_, now + kSaveDelay); }

void Journal::SaveIfDue(absl::Time now) {
  if (now >= save_at_) Save();
}

void Journal::Store(decltype(DiskOp::action) action) {
  Send(std::move(action));
  storing_ = true;
}

bool Journal::OnDiskDone(const DiskOp& op, const DiskResult& result, absl::Time now) {
  if (std::holds_alternative<AppendLog>(op.action)) return false;
  if (std::holds_alternative<SaveJob>(op.action)) {
    if (!result.ok()) SaveSoon(now);
    return false;
  }
  // Operations finish in order, so even an abandoned generation's result is what the disk holds.
  if (result.ok()) {
    progress_ = *result;
    data_ = progress_ ? std::optional(progress_->data()) : std::nullopt;
    NoteStored(op, now);
  }
  if (op.generation == generation()) storing_ = false;
  return true;
}

void Journal::NoteStored(const DiskOp& op, absl::Time now) {
  if (const auto* commit = std::get_if<Commit>(&op.action)) {
    if (IsCheckpoint(commit->progress)) last_checkpoint_ = now;
    if (commit->base && plan_.mesh) {
      Note("checkpointed", "", absl::StrCat("round ", commit->progress.round(), " is stored"));
    } else {
      Note(commit->base ? "committed" : "initialized", "", DescribeCommit(plan_, *commit));
    }
  } else if (const auto* saved = std::get_if<SaveEvaluation>(&op.action)) {
    if (saved->fresh && saved->progress.has_eval() &&
        saved->progress.eval().round() == saved->progress.round()) {
      Note("evaluated", "", DescribeEvaluation(saved->progress.eval()));
    }
  } else if (!std::holds_alternative<SpendBudget>(op.action)) {
    last_checkpoint_ = now;
  }
}

void Journal::Describe(v1::JobStatus& status) const {
  const v1::JobSpec& spec = record_.spec();
  status.set_id(record_.id());
  status.set_owner(record_.owner());
  *status.mutable_evaluation_withheld() = record_.evaluation_withheld();
  status.set_name(spec.name());
  status.set_state(record_.state());
  status.set_reason(record_.reason());
  DescribeLength(plan_, status);
  if (IsScript(spec) || spec.has_privacy()) status.set_train_loss(NAN);
  if (spec.privacy().has_differential())
    *status.mutable_privacy() = SpentBy(spec, record_.private_rounds());
  status.set_priority(spec.priority());
  status.set_generation(generation());
  *status.mutable_submit_time() = record_.submit_time();
  *status.mutable_rejected_updates() = record_.rejected_updates();
  if (const std::optional<Progress>& reached = latest()) DescribeProgress(plan_, *reached, status);
  status.set_checkpoint_round(progress_ ? progress_->checkpoint_round() : 0);
  if (progress_ && progress_->has_checkpoint_time())
    *status.mutable_last_checkpoint_time() = progress_->checkpoint_time();
}

}  // namespace regatta
