#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "worker/native/data/dataset.h"

namespace regatta {

inline constexpr auto kImageExtensions =
    std::to_array<std::string_view>({".jpg", ".jpeg", ".jfif", ".jpe", ".png"});

// As torchvision's ImageFolder: each folder is a class. Images are decoded as they are needed.
absl::StatusOr<Dataset> LoadImageFolder(const v1::JobSpec& spec, const DataContext& context);

// Opens images without labels. `files` must not be empty, and the first decides the shape.
absl::StatusOr<Samples> OpenImages(const std::vector<Path>& files,
                                   const v1::Data::ImageFolder& settings);

}  // namespace regatta
