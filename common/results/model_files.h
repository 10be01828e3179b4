// One model's files, in the forms that PyTorch, transformers and PEFT open.
#pragma once

#include <array>
#include <string_view>

#include "absl/status/status.h"
#include "common/base/file.h"
#include "common/results/attachments.h"
#include "regatta/v1/hub.pb.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

inline constexpr const char* kModelFile = "model.safetensors";
inline constexpr const char* kAdapterFile = "adapter_model.safetensors";
// The model comes last, as it marks a folder as complete.
inline constexpr std::array kModelFiles = {"model.pt", kAdapterFile, kAdapterConfigFile,
                                           kModelFile};
// Which pretrained weights a fine-tune was trained from.
inline constexpr const char* kBaseFile = "base.json";
inline constexpr std::string_view kPeftPrefix = "base_model.model.";

struct ModelSource {
  const v1::JobSpec& job;
  // The job's `model`, completed with the fields that a pretrained checkpoint gave.
  const v1::Model& architecture;
  uint32_t client = 0;
  // False if private tensors are missing.
  bool whole = true;
  // For the commit and the digest of a pretrained model.
  const v1::DataSummary& data;
  const Attachments& attachments;
};

// `folder` holds kModelFile. This adds model.pt, and the files for TorchScript, transformers or
// PEFT.
absl::Status AddModelForms(const ModelSource& source, const Path& folder);
bool NeedsConfig(const v1::JobSpec& job);

// The files that a fine-tune has from its base, or about it.
std::vector<std::string> InheritedFiles();
// Writes those of kCompanionFiles that are attached.
absl::Status WriteCompanions(const Attachments& attachments, const Path& folder);
// As kBaseFile has it.
std::string DigestText(uint32_t digest);

// What PEFT calls a factor of the first expert, or of attention.
std::string PeftName(std::string_view tensor);

}  // namespace regatta
