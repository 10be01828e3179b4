// Preloaded on a real GPU, this spoils the tuned path: CUDA graphs crash if FAKE_GPU_FAULT is
// "crash", and otherwise do nothing.
#include <csignal>
#include <cstdlib>
#include <string_view>

// NOLINTNEXTLINE(readability-identifier-naming): the runtime's name.
extern "C" int cudaGraphLaunch(void* /*graph*/, void* /*stream*/) {
  const char* fault = std::getenv("FAKE_GPU_FAULT");
  if (fault != nullptr && std::string_view(fault) == "crash") std::raise(SIGSEGV);
  return 0;
}
