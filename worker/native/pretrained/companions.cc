#include "worker/native/pretrained/companions.h"

#include "common/base/status_macros.h"
#include "common/job/resolve_parts.h"
#include "common/json/print_message.h"
#include "worker/native/pretrained/config.h"

namespace regatta {
namespace {

Json ConfigOfFineTune(Json config, const v1::Model& model) {
  // `_name_or_path` is a path on somebody's machine, and `auto_map` names code that is not copied.
  for (const char* key : {"_name_or_path", "auto_map", "transformers_weights", "torch_dtype"})
    config.erase(key);
  config["dtype"] = "float32";
  if (model.kind_case() == v1::Model::KIND_NOT_SET) return config;
  const bool gpt2 = model.has_gpt2();
  const Json fields = Json::parse(gpt2 ? PrintMessage(model.gpt2(), JsonStyle::kSettings)
                                       : PrintMessage(model.llama(), JsonStyle::kSettings));
  for (const auto& [key, value] : fields.items()) {
    if (IsDropoutField(key) || key == "pad_token_id" || key == "tie_word_embeddings")
      config[key] = value;
  }
  config["architectures"] = Json::array({gpt2 ? "GPT2LMHeadModel" : "LlamaForCausalLM"});
  config["regatta_version"] = REGATTA_VERSION;
  return config;
}

// AutoTokenizer falls back on config.json for its class, and an adapter's folder has none.
void NameTokenizerClass(const Path& folder, Json& config, Attachments& files) {
  const bool whole = Exists(folder / "tokenizer.json");
  if (!whole && !Exists(folder / "vocab.json") && !Exists(folder / "tokenizer.model")) return;
  absl::StatusOr<Json> settings = Json::object();
  if (Exists(folder / kTokenizerConfigFile))
    settings = ReadSettingsFile(folder / kTokenizerConfigFile);
  if (!settings.ok()) return;
  Json& name = (*settings)["tokenizer_class"];
  if (!name.is_null()) return;
  name = config["tokenizer_class"];
  if (name.is_null() && config["model_type"] == "gpt2") name = "GPT2Tokenizer";
  if (name.is_null()) name = whole ? "PreTrainedTokenizerFast" : "LlamaTokenizer";
  files[AttachmentFor(kTokenizerConfigFile)] = settings->dump(2) + "\n";
}

}  // namespace

absl::StatusOr<Attachments> ReadCompanions(const Path& folder, const v1::Model& model) {
  ASSIGN_OR_RETURN(Json config, ReadSettingsFile(folder / kConfigFile));
  Attachments files = {
      {AttachmentFor(kConfigFile), ConfigOfFineTune(config, model).dump(2) + "\n"}};
  for (const char* name : kCompanionFiles) {
    if (!Exists(folder / name)) continue;
    ASSIGN_OR_RETURN(files[AttachmentFor(name)], ReadWholeFile(folder / name, kMaxAttachmentBytes));
  }
  if (model.has_lora()) NameTokenizerClass(folder, config, files);
  return files;
}

}  // namespace regatta
