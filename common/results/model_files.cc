#include "common/results/model_files.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/status_macros.h"
#include "common/job/adapters.h"
#include "common/job/traits.h"
#include "common/json/document.h"
#include "common/json/print_message.h"
#include "common/results/torch_archive.h"
#include "common/tensor/splice.h"

namespace regatta {
namespace {

constexpr const char* kConfigMark = "regatta_version";

// What transformers' from_pretrained reads.
Json TransformersConfig(const v1::Model& model) {
  const bool gpt2 = model.has_gpt2();
  Json json = Json::parse(gpt2 ? PrintMessage(model.gpt2(), JsonStyle::kSettings)
                               : PrintMessage(model.llama(), JsonStyle::kSettings));
  json["model_type"] = KindOf(model);
  json["architectures"] = Json::array({gpt2 ? "GPT2LMHeadModel" : "LlamaForCausalLM"});
  // Its defaults for these are tokens of one particular vocabulary.
  if (model.gpt2().vocab_size() < 50257) json["bos_token_id"] = json["eos_token_id"] = nullptr;
  if (model.llama().has_rope_scaling()) json["rope_scaling"]["rope_type"] = "llama3";
  json[kConfigMark] = REGATTA_VERSION;
  return json;
}

Json PeftConfig(const v1::Model& model, uint32_t client) {
  const v1::Pretrained& base = model.pretrained();
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {"base_model_name_or_path", base.has_hub() ? base.hub() : base.path()},
          {"revision", base.has_hub() ? Json(base.revision()) : Json()},
          {"r", RankOf(model.lora(), client)},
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
    tensor.name = absl::StrCat(
        kPeftPrefix, absl::StrReplaceAll(tensor.name, {{absl::StrCat(kExpertsPart, "0."), "."}}));
    return !tensor.name.ends_with(kActiveRank);
  });
  return adapter.Write(path);
}

}  // namespace

bool NeedsConfig(const v1::JobSpec& job) { return IsLanguageModel(job) && !job.model().has_lora(); }

absl::Status AddModelForms(const ModelSource& source, const Path& folder) {
  ASSIGN_OR_RETURN(TensorReader model, TensorReader::OpenStored(folder / kModelFile));
  RETURN_IF_ERROR(WriteTorchArchive(model, folder / "model.pt"));
  if (NeedsConfig(source.job))
    return WriteWholeFile(folder / kConfigFile,
                          TransformersConfig(source.architecture).dump(2) + "\n");
  if (!source.job.model().has_lora() || !source.whole ||
      !WhyNotPeft(source.job, source.client).empty())
    return absl::OkStatus();
  RETURN_IF_ERROR(WriteAdapter(std::move(model), folder / kAdapterFile));
  return WriteWholeFile(folder / kAdapterConfigFile,
                        PeftConfig(source.job.model(), source.client).dump(2) + "\n");
}

}  // namespace regatta
