#include "common/results/model_files.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/base/status_macros.h"
#include "common/job/adapters.h"
#include "common/job/traits.h"
#include "common/json/document.h"
#include "common/json/print_message.h"
#include "common/results/module_file.h"
#include "common/results/torch_archive.h"
#include "common/tensor/splice.h"

namespace regatta {
namespace {

constexpr const char* kConfigMark = "regatta_version";

// What transformers' from_pretrained reads, for a model that has no base's config.json.
Json TransformersConfig(const v1::Model& model) {
  const bool gpt2 = model.has_gpt2();
  Json json = Json::parse(gpt2 ? PrintMessage(model.gpt2(), JsonStyle::kSettings)
                               : PrintMessage(model.llama(), JsonStyle::kSettings));
  json["model_type"] = KindOf(model);
  json["architectures"] = Json::array({gpt2 ? "GPT2LMHeadModel" : "LlamaForCausalLM"});
  // transformers' defaults for these two ids are tokens of one particular vocabulary.
  if (model.gpt2().vocab_size() < 50257) json["bos_token_id"] = json["eos_token_id"] = nullptr;
  if (model.llama().has_rope_scaling()) json["rope_scaling"]["rope_type"] = "llama3";
  json[kConfigMark] = REGATTA_VERSION;
  return json;
}

Json BaseRecord(const ModelSource& source) {
  Json json = Json::parse(PrintMessage(source.job.model().pretrained(), JsonStyle::kSettings));
  if (!source.data.base_commit().empty()) json["commit"] = source.data.base_commit();
  json["digest"] = DigestText(source.data.weights_digest());
  return json;
}

Json PeftConfig(const ModelSource& source) {
  const v1::Model& model = source.job.model();
  const v1::Pretrained& base = model.pretrained();
  const std::string& commit = source.data.base_commit();
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {"base_model_name_or_path", base.has_hub() ? base.hub() : base.path()},
          {"revision", base.has_hub() ? Json(commit.empty() ? base.revision() : commit) : Json()},
          {"r", RankOf(model.lora(), source.client)},
          {"lora_alpha", model.lora().alpha()},
          {"use_rslora", model.lora().scaling() == "sqrt_rank"},
          {"lora_dropout", model.lora().dropout()},
          {"target_modules", model.has_gpt2() ? Json::array({"c_attn", "c_proj", "c_fc"})
                                              : Json::array({"q_proj", "k_proj", "v_proj", "o_proj",
                                                             "gate_proj", "up_proj", "down_proj"})},
          {"fan_in_fan_out", model.has_gpt2()},
          {"bias", "none"}};
}

absl::Status WriteAdapter(TensorReader model, const Path& path) {
  Splice adapter;
  adapter.Add(std::move(model), [](TensorInfo& tensor) {
    tensor.name = PeftName(tensor.name);
    return !tensor.name.ends_with(kActiveRank);
  });
  return adapter.Write(path);
}

// The recipe's tensors have the names that transformers or PEFT gives them, and it has attached the
// file that describes them.
absl::Status AddFormsOfRecipe(const ModelSource& source, TensorReader model, const Path& folder) {
  const char* name = HasAdapters(source.job) ? kAdapterConfigFile : kConfigFile;
  if (const std::string* config = FindAttachment(source.attachments, AttachmentFor(name)))
    RETURN_IF_ERROR(WriteWholeFile(folder / name, *config));
  if (!HasAdapters(source.job)) return absl::OkStatus();
  Splice adapter;
  adapter.Add(std::move(model), [](const TensorInfo&) { return true; });
  return adapter.Write(folder / kAdapterFile);
}

}  // namespace

bool NeedsConfig(const v1::JobSpec& job) {
  return (IsLanguageModel(job) || IsFineTune(job)) && !HasAdapters(job);
}

std::vector<std::string> InheritedFiles() {
  std::vector<std::string> names(kCompanionFiles.begin(), kCompanionFiles.end());
  names.emplace_back(kBaseFile);
  return names;
}

absl::Status WriteCompanions(const Attachments& attachments, const Path& folder) {
  for (const char* name : kCompanionFiles) {
    if (const std::string* bytes = FindAttachment(attachments, AttachmentFor(name)))
      RETURN_IF_ERROR(WriteWholeFile(folder / name, *bytes));
  }
  return absl::OkStatus();
}

std::string DigestText(uint32_t digest) { return absl::StrFormat("%08x", digest); }

std::string PeftName(std::string_view tensor) {
  return absl::StrCat(kPeftPrefix,
                      absl::StrReplaceAll(tensor, {{absl::StrCat(kExpertsPart, "0."), "."}}));
}

absl::Status AddModelForms(const ModelSource& source, const Path& folder) {
  const v1::JobSpec& job = source.job;
  ASSIGN_OR_RETURN(TensorReader model, TensorReader::OpenStored(folder / kModelFile));
  RETURN_IF_ERROR(WriteTorchArchive(model, folder / "model.pt"));
  if (job.model().has_torchscript()) return WriteModule(source.attachments, model, folder);
  RETURN_IF_ERROR(WriteCompanions(source.attachments, folder));
  if (job.model().has_huggingface()) return AddFormsOfRecipe(source, std::move(model), folder);
  if (job.model().has_pretrained() && source.data.has_architecture())
    RETURN_IF_ERROR(WriteWholeFile(folder / kBaseFile, BaseRecord(source).dump(2) + "\n"));
  // Beside adapters, a config.json would make transformers take them for a whole model.
  if (NeedsConfig(job)) {
    const std::string* config = FindAttachment(source.attachments, AttachmentFor(kConfigFile));
    return WriteWholeFile(
        folder / kConfigFile,
        config != nullptr ? *config : TransformersConfig(source.architecture).dump(2) + "\n");
  }
  if (!job.model().has_lora() || !source.whole || !WhyNotPeft(job, source.client).empty())
    return absl::OkStatus();
  RETURN_IF_ERROR(WriteAdapter(std::move(model), folder / kAdapterFile));
  return WriteWholeFile(folder / kAdapterConfigFile, PeftConfig(source).dump(2) + "\n");
}

}  // namespace regatta
