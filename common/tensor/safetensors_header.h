// The header of a safetensors file: an 8-byte length, then JSON. The data follows it.
//
// Our files add to its "__metadata__", under "regatta", the format's version and, in the layout's
// order, each tensor's name, role, aliases and CRC-32. So the header's own CRC-32, the file's
// *digest*, vouches for the whole file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/layout.h"

namespace regatta {

inline constexpr uint64_t kMaxHeaderBytes = 32 << 20;

struct SafetensorsHeader {
  Layout layout;
  // Where each tensor begins, from the start of the data.
  std::vector<uint64_t> offsets;
  // The CRC-32 of each tensor. Empty for a file that another program wrote.
  std::vector<uint32_t> checksums;
};

// Places the tensors widest element first, which keeps each of them aligned. Checksums are zero.
SafetensorsHeader PlanHeader(Layout layout);

// With the length in front. The size does not depend on the checksums' values.
std::string EncodeHeader(const SafetensorsHeader& header);

// `text` is without the length. InvalidArgument unless it describes exactly `data_bytes` of data.
absl::StatusOr<SafetensorsHeader> DecodeHeader(std::string_view text, uint64_t data_bytes);

}  // namespace regatta
