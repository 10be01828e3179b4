#pragma once

#include <dlfcn.h>

namespace regatta {

// One of the libraries of NVIDIA's driver. They are opened as the program runs, since a machine
// need not have them, and never closed, since they start threads.
class DriverLibrary {
 public:
  static constexpr const char* kCuda = "libcuda.so.1";
  static constexpr const char* kNvml = "libnvidia-ml.so.1";
  // The value of CUDA_ERROR_NOT_FOUND, which Call returns for a missing function.
  static constexpr int kNoSuchFunction = 500;

  // If it fails, dlerror says why.
  explicit DriverLibrary(const char* name) : handle_(dlopen(name, RTLD_NOW)) {}

  bool opened() const { return handle_ != nullptr; }

  // Gives the function's error code, which in both libraries is 0 for success.
  template <typename... Arguments>
  int Call(const char* name, Arguments... arguments) const {
    void* symbol = opened() ? dlsym(handle_, name) : nullptr;
    return symbol == nullptr ? kNoSuchFunction
                             : reinterpret_cast<int (*)(Arguments...)>(symbol)(arguments...);
  }

 private:
  void* handle_;
};

}  // namespace regatta
