#pragma once

#include <array>
#include <string>
#include <vector>

#include "worker/native/data/dataset.h"

namespace regatta {

// A public data set in MNIST's format.
struct BuiltinSource {
  std::string name;
  // The digests of the uncompressed files, in the order of kIdxNames. Mirrors compress the files
  // differently.
  std::array<std::string, 4> sha256;
  // Empty if Debian does not have it.
  std::string debian_package;
  // Where that package puts the files, relative to the root folder.
  Path debian_folder;
  std::vector<std::string> urls;
};

// Reads the data set from the data folder's `name`/ if the files are there, and otherwise from the
// cache. One worker fills the cache while the others wait: from the mirror if one is set, else from
// Debian, else from the publisher. Every file is checked each time, and a damaged cache is filled
// again.
absl::StatusOr<Dataset> LoadSource(const BuiltinSource& source, const DataContext& context);

absl::StatusOr<Dataset> LoadBuiltin(const v1::JobSpec& spec, const DataContext& context);

}  // namespace regatta
