#pragma once

#include <string>

#include "common/base/file.h"

namespace regatta {

// A worker's default id, HOST-N, so that workers need no --id to differ. A local shard belongs to
// an id. So the state folder remembers which data folder each id has served, and workers get their
// old ids back in whatever order they restart. A new worker gets the lowest N that is neither
// remembered nor held by a worker on this machine.
struct DefaultId {
  std::string id;
  // The id is held for as long as this is open.
  Descriptor claim;
};

DefaultId ClaimDefaultId(const Path& state_dir, const Path& data_dir);

}  // namespace regatta
