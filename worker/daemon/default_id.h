#pragma once

#include <string>

#include "common/base/file.h"

namespace regatta {

// HOST-N, with the lowest N that no other worker on this machine holds. So workers need no --id to
// differ, and one that restarts gets its id back.
struct DefaultId {
  std::string id;
  // N is held for as long as this is open.
  Descriptor claim;
};

DefaultId ClaimDefaultId();

}  // namespace regatta
