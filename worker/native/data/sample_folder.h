#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "worker/native/data/dataset.h"

namespace regatta {

inline constexpr auto kSampleExtensions = std::to_array<std::string_view>({".pt", ".pth"});

// Reads every file once for its label, and then again whenever its input is needed.
absl::StatusOr<Dataset> LoadSampleFolder(const v1::JobSpec& spec, const DataContext& context);

// Opens samples without labels, for a model that was trained on `settings`. `files` must not be
// empty, and the first decides the shape.
absl::StatusOr<Samples> OpenSampleFiles(const std::vector<Path>& files, const v1::Data& settings,
                                        const v1::DataSummary& trained, const DataContext& context);

}  // namespace regatta
