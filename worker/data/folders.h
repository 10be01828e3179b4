// Data that is a file for each sample.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "worker/data/dataset.h"

namespace regatta {

// The files with those extensions, in any case, in `folder` and below, sorted. Hidden ones are left
// out. A symbolic link must lead where `context` allows.
absl::StatusOr<std::vector<Path>> ListFiles(const Path& folder,
                                            std::span<const std::string_view> extensions,
                                            const DataContext& context);

struct SplitFolders {
  Path train;
  // Empty if samples are to be held out.
  Path test;
};

// A folder with `train` and `test` or `val` in it stands for those two.
absl::StatusOr<SplitFolders> FindSplits(const std::string& path, const std::string& test_path,
                                        const DataContext& context);

}  // namespace regatta
