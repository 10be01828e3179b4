#pragma once

#include <string>
#include <string_view>

namespace regatta {

// Where the tensors of a TorchScript file lie in it, as common/results/module_file.h describes.
// A tensor that has no place of its own is left out: one that the module's __setstate__ computes,
// one in a compressed record, or one that overlaps another. LibTorch's exceptions pass through.
std::string FindPlaces(std::string_view module);

}  // namespace regatta
