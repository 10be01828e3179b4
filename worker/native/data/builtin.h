#pragma once

#include <array>
#include <string>
#include <vector>

#include "worker/native/data/dataset.h"

namespace regatta {

// A public data set in MNIST's format.
struct BuiltinSource {
  std::string name;
  // Of the uncompressed files, in the order of kIdxNames: mirrors compress them differently.
  std::array<std::string, 4> sha256;
  // Empty if Debian does not have it.
  std::string debian_package;
  // Where that package puts the files, from the root.
  Path debian_folder;
  std::vector<std::string> urls;
};

// From the data folder's `name`/ if the files are there; otherwise from the cache, which one worker
// fills while the others wait: from the mirror if one is set, else from Debian, else from the
// publisher. Every file is checked each time, and a damaged cache is filled again.
absl::StatusOr<Dataset> LoadSource(const BuiltinSource& source, const DataContext& context);

absl::StatusOr<Dataset> LoadBuiltin(const v1::JobSpec& spec, const DataContext& context);

}  // namespace regatta
