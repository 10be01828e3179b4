#pragma once

#include <string>

#include "common/base/file.h"

namespace regatta {

// HOST-N, so that workers need no --id to differ. A local shard belongs to an id, so the state
// folder remembers which data folder each has served, and a worker that restarts gets its own back
// in any order. A new one gets the lowest N that is neither remembered nor held by a worker on this
// machine.
struct DefaultId {
  std::string id;
  // The id is held for as long as this is open.
  Descriptor claim;
};

DefaultId ClaimDefaultId(const Path& state_dir, const Path& data_dir);

}  // namespace regatta
