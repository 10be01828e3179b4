// Files that the results need beside the model. Each travels as one U8 tensor of a reserved name.
//
// The worker that makes a job's starting weights sends its attachments after them. The coordinator
// keeps them apart from the rounds, and puts them at the end of every download.
#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>

#include "common/tensor/layout.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// From a tensor's name to its bytes.
using Attachments = std::map<std::string, std::string>;

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";
// What transformers reads of a pretrained model, beside its weights and kConfigFile.
inline constexpr std::array kCompanionFiles = {
    "generation_config.json",  "chat_template.jinja", kTokenizerConfigFile,
    "special_tokens_map.json", "added_tokens.json",   "tokenizer.json",
    "tokenizer.model",         "vocab.json",          "merges.txt"};

// Where the tensors lie in a TorchScript file: see module_file.h.
inline constexpr const char* kPlacesTensor = "torchscript/places";

inline constexpr uint64_t kMaxAttachmentBytes = 128 << 20;

// The name under which kConfigFile, kAdapterConfigFile or one of kCompanionFiles travels.
std::string AttachmentFor(std::string_view file);

// Whether the tensor is a file, and no part of the job's model. A TorchScript module is one.
bool IsAttachment(const v1::JobSpec& job, const TensorInfo& tensor);

// InvalidArgument unless a worker may send this attachment. A worker may not send the TorchScript
// module, as that is code.
absl::Status CheckAttachment(const TensorInfo& tensor);

// Null if there is none.
const std::string* FindAttachment(const Attachments& attachments, std::string_view name);

}  // namespace regatta
