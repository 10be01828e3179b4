// A TorchScript file on its way from the user to the workers, and back with the results.
#pragma once

#include <string>

#include "common/base/file.h"
#include "common/tensor/stream.h"

namespace regatta {

inline constexpr const char* kModuleFile = "module.pt";

// InvalidArgument unless it looks like what torch.jit.save writes, and has at most 4 GiB.
absl::StatusOr<std::string> ReadModule(const Path& path);

Layout ModuleLayout(uint64_t bytes);
absl::Status CheckModuleLayout(const Layout& layout);
// `bytes` must outlive it.
ChunkSource ModuleSource(std::string_view bytes);

// If the folder's model file has a module among its tensors, that becomes kModuleFile.
absl::Status TakeModuleOut(const Path& folder);

}  // namespace regatta
