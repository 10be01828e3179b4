// One model's files, in the forms that PyTorch, transformers and PEFT open.
#pragma once

#include <array>
#include <string_view>

#include "absl/status/status.h"
#include "common/base/file.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

inline constexpr const char* kModelFile = "model.safetensors";
inline constexpr const char* kAdapterFile = "adapter_model.safetensors";
inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
// The model comes last, as it marks a folder as complete.
inline constexpr std::array kModelFiles = {"model.pt", kAdapterFile, kAdapterConfigFile,
                                           kModelFile};
inline constexpr const char* kConfigFile = "config.json";
inline constexpr std::string_view kPeftPrefix = "base_model.model.";

struct ModelSource {
  const v1::JobSpec& job;
  // The job's model, with the fields that a pretrained checkpoint gave.
  const v1::Model& architecture;
  uint32_t client = 0;
  // False if private tensors are missing.
  bool whole = true;
};

// `folder` holds kModelFile. This adds model.pt, and the files for transformers or PEFT.
absl::Status AddModelForms(const ModelSource& source, const Path& folder);
bool NeedsConfig(const v1::JobSpec& job);

}  // namespace regatta
