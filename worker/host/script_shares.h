// What a script is told of its share of a mesh's attempt.
#pragma once

#include "engine/mesh/session.h"
#include "worker/host/script_data.h"

namespace regatta {

struct ScriptShares {
  MeshSession& session;
  ScriptData& data;
  // The shard whose samples the script has, if the data is local.
  uint32_t shard = 0;
  // Whether the script has made a scheduler that depends on the job's length.
  bool schedule_has_end = false;

  // The share in hand, for training or for an evaluation.
  absl::StatusOr<internal::Share> InHand() const;
  // Under `ddp` and `fsdp`: the batches that are likely to follow the share in hand, within its
  // epoch.
  internal::Batches Forecast() const;
  // The stream of samples that the script's share is drawn from.
  SampleStream& stream() const { return data.StreamOf(shard, 0); }
};

}  // namespace regatta
