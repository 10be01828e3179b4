#pragma once

namespace regatta {

// Carries out the CheckOrder that comes on the trainer's socket, and sends its news there.
[[noreturn]] void RunCheck();

}  // namespace regatta
