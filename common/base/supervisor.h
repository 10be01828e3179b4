#pragma once

#include <string_view>

namespace regatta {

// Tells systemd of a state, such as "READY=1", as sd_notify does. Without NOTIFY_SOCKET it does
// nothing.
void NotifySupervisor(std::string_view state);

}  // namespace regatta
