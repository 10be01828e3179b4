// A TorchScript file on its way from the user to the workers, and back with the results.
//
// The file is a zip archive, in which each storage is an uncompressed record data/KEY. The results
// get the user's own file with the trained values written over those records, which takes no
// LibTorch. kPlacesTensor says where: it is a JSON object with an entry for each tensor's name.
//
//   "record"             where the bytes of its storage start in the file
//   "width"              the bytes of an element
//   "shape"
//   "offset", "strides"  within the storage, in elements
#pragma once

#include <string>

#include "common/base/file.h"
#include "common/results/attachments.h"
#include "common/tensor/stream.h"

namespace regatta {

inline constexpr const char* kModuleFile = "module.pt";
// Written in place of kModuleFile if the trained values have no place in the module. It holds the
// module's file as it was given, as a tensor of bytes. `worker predict` can open it, and nothing
// mistakes it for the trained model.
inline constexpr const char* kPackedModuleFile = "module.safetensors";

// InvalidArgument unless it looks like what torch.jit.save writes, and has at most 4 GiB.
absl::StatusOr<std::string> ReadModule(const Path& path);

Layout ModuleLayout(uint64_t bytes);
absl::Status CheckModuleLayout(const Layout& layout);

// Writes the attached module into `folder`, as kModuleFile with the values of `model`, or else as
// kPackedModuleFile. Whatever kPlacesTensor says, only the records of tensors change.
absl::Status WriteModule(const Attachments& attachments, TensorReader& model, const Path& folder);
// Reads the module from a kModuleFile or a kPackedModuleFile.
absl::StatusOr<std::string> ReadWrittenModule(const Path& path);

}  // namespace regatta
