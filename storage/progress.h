// What is stored with a round's tensors, and how a mesh's own figures become that.
#pragma once

#include "common/job/plan.h"
#include "regatta/internal/store.pb.h"

namespace regatta {

using internal::JobRecord;
using internal::Progress;

inline bool IsCheckpoint(const Progress& progress) {
  return progress.checkpoint_round() == progress.round();
}

inline JobCounters CountersOf(const Progress& progress) {
  return {progress.data().train_samples(), progress.round(), progress.samples(),
          !progress.position().owed().empty()};
}

v1::MeshProgress ToMeshProgress(const Progress& progress);

// `stored`, moved on to what a mesh reports. It still names the stored checkpoint and file.
Progress WithMeshProgress(Progress stored, const v1::MeshProgress& report);

}  // namespace regatta
