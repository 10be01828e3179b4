// What a script is told of its share of a mesh's attempt.
#pragma once

#include "engine/mesh/session.h"
#include "worker/host/script_data.h"

namespace regatta {

struct ScriptShares {
  MeshSession& session;
  ScriptData& data;
  // Whose samples the script has, if they are local.
  uint32_t shard = 0;
  // The script has made a scheduler for the job's length.
  bool schedule_has_end = false;

  // The share in hand, for training or for an evaluation.
  absl::StatusOr<internal::Share> InHand() const;
  // Under `ddp` and `fsdp`: the batches that are likely to follow it in its epoch.
  internal::Batches Forecast() const;
  // Of the samples that its share is drawn from.
  SampleStream& stream() const { return data.StreamOf(shard, 0); }
};

}  // namespace regatta
