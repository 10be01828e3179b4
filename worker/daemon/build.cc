#include "worker/daemon/device.h"

namespace regatta {

bool BuildHasCuda() { return REGATTA_CUDA != 0; }

}  // namespace regatta
