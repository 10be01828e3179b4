// Linked before the worker's library, this takes the place of its build.cc.
#include "worker/daemon/device.h"

namespace regatta {

bool BuildHasCuda() { return true; }

}  // namespace regatta
