// Preloaded, this makes every file system look like one without flock. If NO_LOCKS_AT_ALL is set,
// it has none of fcntl's locks on open files either.
#include <dlfcn.h>
#include <fcntl.h>

#include <cerrno>
#include <cstdarg>
#include <cstdlib>

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {
int flock(int /*descriptor*/, int /*operation*/) {
  errno = ENOSYS;
  return -1;
}

int fcntl(int descriptor, int command, ...) {
  if ((command == F_OFD_SETLK || command == F_OFD_SETLKW) &&
      std::getenv("NO_LOCKS_AT_ALL") != nullptr) {
    errno = ENOSYS;
    return -1;
  }
  va_list arguments;
  va_start(arguments, command);
  void* argument = va_arg(arguments, void*);
  va_end(arguments);
  const auto real = reinterpret_cast<int (*)(int, int, ...)>(dlsym(RTLD_NEXT, "fcntl"));
  return real(descriptor, command, argument);
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
