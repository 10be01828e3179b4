// Preloaded on a real GPU, this adds a byte to the file WAITS_FILE whenever the process's main
// thread waits for the GPU: "s" for all that is queued, and "e" for an event.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

namespace {

template <typename... Arguments>
int Counted(char kind, const char* name, Arguments... arguments) {
  const char* path = std::getenv("WAITS_FILE");
  if (path == nullptr) std::abort();
  static const int kFile = open(path, O_WRONLY | O_APPEND | O_CREAT, 0600);
  if (syscall(SYS_gettid) == getpid() && write(kFile, &kind, 1) != 1) std::abort();
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the runtime's names.
extern "C" {
int cudaDeviceSynchronize() { return Counted('s', __func__); }
int cudaStreamSynchronize(void* stream) { return Counted('s', __func__, stream); }
int cudaEventSynchronize(void* event) { return Counted('e', __func__, event); }
}
// NOLINTEND(readability-identifier-naming)
