// The IDX format of MNIST: a big-endian header, then unsigned bytes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "worker/native/data/dataset.h"

namespace regatta {

// Training images and labels, then test images and labels.
inline constexpr std::array<std::string_view, 4> kIdxNames = {
    "train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte"};

struct IdxFile {
  Path path;
  std::vector<uint8_t> header;
  std::vector<uint32_t> shape;
  std::vector<uint8_t> values;
};

// The file called `name` in `folder`, in any of its usual spellings, gzipped or not.
std::optional<Path> FindIdxFile(const Path& folder, std::string_view name);

// Reads a file that is gzipped or not, whatever its name. Memory use follows what is in the file,
// and not the size that its header claims.
absl::StatusOr<IdxFile> ReadIdxFile(const Path& path);

// `files` are in the order of kIdxNames.
absl::StatusOr<Dataset> AssembleIdx(std::array<IdxFile, 4> files);

absl::StatusOr<Dataset> LoadIdx(const v1::JobSpec& spec, const DataContext& context);

}  // namespace regatta
