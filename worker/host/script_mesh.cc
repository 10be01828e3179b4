#include "worker/host/script_mesh.h"

#include "common/base/status_macros.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr absl::Duration kWatchPeriod = absl::Milliseconds(50);

}  // namespace

ScriptMesh::ScriptMesh(HubSession& hub, ScriptLink& link, std::function<absl::Status()> watch)
    : hub_(hub),
      link_(link),
      watch_(std::move(watch)),
      group_(link),
      replica_(hub.plan(), link, group_,
               {.main = [&hub] { return hub.daemon().main(); },
                .tick = [&hub](double progress) { hub.Tick(progress); }}) {}

absl::Status ScriptMesh::Open() {
  const auto watch = [this] {
    if (MonotonicNow() < watched_at_ + kWatchPeriod) return link_.Break(absl::OkStatus());
    watched_at_ = MonotonicNow();
    return link_.Break(watch_());
  };
  ASSIGN_OR_RETURN(task_, MeshTask::Open(hub_, memory_, replica_, watch));
  return absl::OkStatus();
}

void ScriptMesh::CloseTask() {
  group_.StopAsking();
  task_.reset();
}

absl::Status ScriptMesh::Connect() {
  RETURN_IF_ERROR(Open());
  const absl::StatusOr<bool> joined = task_->session().JoinGroup();
  has_shards_ = joined.value_or(false);
  if (has_shards_) return absl::OkStatus();
  CloseTask();
  RETURN_IF_ERROR(joined.status());
  // The worker is leaving or the job is pausing, and this replica has nothing to store.
  RETURN_IF_ERROR(hub_.Commit({}));
  return absl::AbortedError("the task is over.");
}

bool ScriptMesh::LostShards() const {
  return has_shards_ && connected() && (!hub_.busy() || task_->session().Placeless());
}

absl::Status ScriptMesh::Replicate(ScriptData& data, bool schedule_has_end) {
  replica_.Prepare(data, hub_.assignment().slot(), schedule_has_end);
  if (!connected()) RETURN_IF_ERROR(Open());
  absl::Status status = task_->Run();
  CloseTask();
  if (link_.walked_away()) Leave();
  return status;
}

absl::Status ScriptMesh::LoadLastRound(ScriptData& data, bool whole) {
  Leave();
  hub_.Enter("fetching");
  ASSIGN_OR_RETURN(const Path spool, SpoolOf(hub_));
  ASSIGN_OR_RETURN(const TensorSource last, FetchTensors(hub_, spool));
  replica_.Prepare(data, hub_.assignment().slot(), /*schedule_has_end=*/false);
  return replica_.Give(last, whole);
}

void ScriptMesh::Leave() {
  CloseTask();
  memory_.held.reset();
}

}  // namespace regatta
