#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/hub/carry.h"
#include "engine/hub/private_folder.h"
#include "engine/hub/session.h"

namespace regatta {

// What Python code carries from one round of a shard to the next, as bytes that only that code can
// read. A script's state commits with the round, under its digest. It is stored by the coordinator
// or on this worker's disk: see Plan::shard_state_travels. An external model's state stays in
// memory, as a trainer's does.
class ShardStates {
 public:
  explicit ShardStates(HubSession& session) : session_(session) {}

  // The state that the session's task starts from. Empty means the script's initial state. A
  // portable state (one without the optimisers) gets `padding` zeros in place of what the host had
  // appended.
  absl::StatusOr<std::string> Load(size_t padding);
  // If Load has failed because a site's state is lost: the names of the earlier states that the
  // site still has.
  const std::vector<uint32_t>& intact() const { return intact_; }
  // Names `state` in the result of a Train task, and either stores it or adds it to the update. If
  // the coordinator is to keep only a portable state, `portable` is added to the update.
  absl::Status Store(const std::string& state, std::string_view portable, v1::TaskResult& result,
                     TensorViews& update);

 private:
  PrivateFolder Folder() const;
  absl::StatusOr<std::string> Fetch();
  absl::StatusOr<std::string> LoadFromDisk(uint32_t name, size_t padding);

  HubSession& session_;
  std::vector<uint32_t> intact_;
  // For an external model: the states after its last committed update and after its last attempt.
  Carry carry_;
  std::string kept_;
  std::string attempted_;
  // For a script: the name of `attempted_`, which spares fetching what this worker has just sent.
  uint32_t attempted_name_ = 0;
};

}  // namespace regatta
