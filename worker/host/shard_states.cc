#include "worker/host/shard_states.h"

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/job/traits.h"
#include "common/privacy/ciphers.h"

namespace regatta {

PrivateFolder ShardStates::Folder() const { return PrivateFolder(session_.private_folder()); }

absl::StatusOr<std::string> ShardStates::Fetch() {
  HostTensors fetched;
  RETURN_IF_ERROR(session_.Fetch(HubSession::Wanted::kShardState,
                                 std::bind_front(&HostTensors::Receive, &fetched)));
  if (fetched.values.size() != 1) return absl::InternalError("the coordinator sent no state.");
  return std::move(fetched.values[0]);
}

absl::StatusOr<std::string> ShardStates::LoadFromDisk(uint32_t name, size_t padding) {
  const v1::Task& task = session_.task();
  const PrivateFolder folder = Folder();
  absl::StatusOr<TensorReader> file = folder.Open(name);
  HostTensors stored;
  absl::Status read = file.ok() ? stored.Read(*file) : file.status();
  if (read.ok()) return std::move(stored.values[0]);
  if (!absl::IsDataLoss(read)) return read;
  if (session_.plan().hub_keeps_shard_states) {
    if (task.has_train()) {
      session_.daemon().Note({absl::StrCat("the optimisers of shard ", task.train().shard(),
                                           " were not on this worker, and start afresh")});
    }
    ASSIGN_OR_RETURN(std::string portable, Fetch());
    portable.append(padding, '\0');
    return portable;
  }
  for (const uint32_t other : task.private_states()) {
    if (other != name && folder.IsIntact(other)) intact_.push_back(other);
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the script's state of this shard is lost: ", read.message(),
                   ". Start the worker with the --state-dir that it had, and resume the job."));
}

absl::StatusOr<std::string> ShardStates::Load(size_t padding) {
  intact_.clear();
  const v1::Task& task = session_.task();
  if (!IsScript(session_.job())) {
    if (!task.has_train()) return "";
    const Carry::From from = carry_.Begin(task.train().committed_samples());
    if (from == Carry::From::kScratch) kept_.clear();
    if (from == Carry::From::kLastAttempt) kept_ = std::exchange(attempted_, "");
    return kept_;
  }
  const uint32_t name = task.private_states().empty() ? 0 : *task.private_states().rbegin();
  if (session_.plan().shard_state_travels) {
    if (name == 0) return "";
    if (name != attempted_name_) return Fetch();
    return attempted_;
  }
  ASSIGN_OR_RETURN(std::string state, name == 0 ? "" : LoadFromDisk(name, padding));
  // A worker that stands in for another must not prune the states of its own shard.
  if (task.has_train() && task.train().shard() == session_.assignment().slot())
    Folder().KeepOnly(task.private_states(), task.train().from_round());
  return state;
}

absl::Status ShardStates::Store(const std::string& state, std::string_view portable,
                                v1::TaskResult& result, TensorViews& update) {
  if (!IsScript(session_.job())) {
    attempted_ = state;
    carry_.Finish();
    return absl::OkStatus();
  }
  if (state.empty()) return absl::OkStatus();
  const auto add = [](TensorViews& tensors, std::string_view bytes) {
    tensors.AddBytes(std::string(kShardStateTensor), v1::TENSOR_ROLE_SHARD_STATE, bytes);
  };
  if (session_.plan().shard_state_travels) {
    add(update, state);
    attempted_ = state;
    attempted_name_ = Crc32(state) | 1;
    result.set_private_state(attempted_name_);
    return absl::OkStatus();
  }
  if (session_.plan().hub_keeps_shard_states) add(update, portable);
  TensorViews alone;
  add(alone, state);
  // The coordinator gets the state's name. Without the salt, that name would be a digest of the
  // site's data.
  const std::string salt = RandomBytes(kKeyBytes);
  if (session_.job().has_privacy()) alone.AddBytes("salt", v1::TENSOR_ROLE_SHARD_STATE, salt);
  ASSIGN_OR_RETURN(const uint32_t name,
                   Folder().Save(alone.layout, alone.Source(), session_.task().train().round()));
  result.set_private_state(name);
  return absl::OkStatus();
}

}  // namespace regatta
