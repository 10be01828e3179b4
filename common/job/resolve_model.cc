#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/resolve_parts.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

constexpr int kMaxLayers = 256;
constexpr Bounds kVocabulary{.low = 2, .high = 1 << 24};
constexpr size_t kMaxHubNameBytes = 200;

void ResolveGpt2(const Section& gpt2, const v1::Model::Gpt2& config) {
  gpt2.Number("vocab_size", 50257, kVocabulary);
  gpt2.Number("n_positions", 1024, kSize);
  const double width = gpt2.Number("n_embd", 768, kSize);
  gpt2.Number("n_layer", 12, {.low = 1, .high = kMaxLayers});
  gpt2.Number("n_head", 12, kSize);
  gpt2.Require(config.n_head() == 0 || config.n_embd() % config.n_head() == 0, "n_head",
               absl::StrCat("must divide n_embd, which is ", config.n_embd(), ", but is ",
                            config.n_head(), "."));
  gpt2.Number("n_inner", 4 * std::min(width, kSize.high), {.low = 1, .high = 4 * kSize.high});
  for (const char* name : {"resid_pdrop", "embd_pdrop", "attn_pdrop"}) {
    gpt2.Number(name, 0.1, kBelowOne);
  }
  gpt2.Number("layer_norm_epsilon", 1e-5, kPositive);
  gpt2.Number("initializer_range", 0.02, kNotNegative);
}

void ResolveRopeScaling(const Section& scaling) {
  scaling.Number("factor", 8, {.low = 1});
  const double low = scaling.Number("low_freq_factor", 1, kPositive);
  scaling.Number("high_freq_factor", 4, {.low = low, .exclude_low = true});
  scaling.Number("original_max_position_embeddings", 8192, kCount);
}

void ResolveLlama(const Section& llama, const v1::Model::Llama& config) {
  llama.Number("vocab_size", 32000, kVocabulary);
  const double width = llama.Number("hidden_size", 4096, kSize);
  llama.Number("intermediate_size", 11008, kSize);
  llama.Number("num_hidden_layers", 32, {.low = 1, .high = kMaxLayers});
  const double heads = std::max(1.0, llama.Number("num_attention_heads", 32, kSize));
  llama.Number("num_key_value_heads", heads, kSize);
  llama.Require(config.num_key_value_heads() == 0 ||
                    config.num_attention_heads() % config.num_key_value_heads() == 0,
                "num_key_value_heads",
                absl::StrCat("must divide num_attention_heads, which is ", heads, "."));
  const double head = llama.Number("head_dim", width / heads, kSize);
  llama.Require(config.head_dim() % 2 == 0, "head_dim",
                absl::StrCat("must be even, but is ", head,
                             ". By default it is hidden_size over num_attention_heads."));
  llama.Number("max_position_embeddings", 2048, kCount);
  llama.Number("rms_norm_eps", 1e-6, kPositive);
  llama.Number("rope_theta", 10000, kPositive);
  if (llama.Has("rope_scaling")) ResolveRopeScaling(llama.Enter("rope_scaling"));
  for (const char* name : {"tie_word_embeddings", "attention_bias", "mlp_bias"})
    llama.Flag(name, false);
  llama.Number("attention_dropout", 0, kBelowOne);
  llama.Check("pad_token_id", {.high = config.vocab_size() - 1.0});
  llama.Number("initializer_range", 0.02, kNotNegative);
}

// The name becomes part of a URL and of a path.
void CheckHubName(const Section& pretrained, std::string_view field, const std::string& name,
                  std::string_view example) {
  pretrained.Text(field, name, kMaxHubNameBytes);
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("._-/", c); };
  pretrained.Require(
      std::ranges::all_of(name, plain) && !absl::StrContains(name, "..") &&
          !absl::StrContains("/" + name + "/", "//") && !absl::StrContains("/" + name, "/."),
      field, absl::StrCat(Quoted(name), " is not a name such as ", Quoted(example), "."));
}

void ResolvePretrained(const Section& model, const std::string& kind, const v1::JobSpec& job) {
  const Section pretrained = model.Enter("pretrained");
  const v1::Pretrained& source = job.model().pretrained();
  pretrained.Require(IsLanguageModel(job), "", "only gpt2 and llama load one. Use init_from.");
  pretrained.Choose();
  if (source.has_hub()) {
    CheckHubName(pretrained, "hub", source.hub(), "distilbert/distilgpt2");
    pretrained.Require(std::ranges::count(source.hub(), '/') <= 1, "hub",
                       R"(has more than OWNER/NAME. For a folder, use "path".)");
    pretrained.Default("revision", "main");
    CheckHubName(pretrained, "revision", source.revision(), "main");
  } else if (source.has_path()) {
    pretrained.Text("path", source.path(), kMaxPathBytes);
    pretrained.Forbid({"revision"}, "only a hub has revisions. Remove it.");
  }
  model.Require(model.Has("lora") || !model.Has("init_from"), "init_from",
                "it would replace all the pretrained weights. Keep one of the two.");
  if (!IsLanguageModel(job)) return;
  const Section config = model.Enter(kind);
  for (const std::string& name : config.Given()) {
    config.Require(IsDropoutField(name) || name == "pad_token_id", name,
                   "the checkpoint's config.json decides it. Remove it: only dropout and "
                   "pad_token_id can be changed.");
    if (IsDropoutField(name)) config.Check(name, kBelowOne);
  }
}

void ResolveExternal(const Section& model, const v1::JobSpec& job) {
  const absl::Status valid = CheckId(job.model().external().name());
  model.Enter("external").Require(valid.ok(), "name", valid.message());
  model.Require(!job.model().activation_checkpointing(), "activation_checkpointing",
                "an external model does that itself. Remove it.");
}

void ResolveTorchScript(const Section& model, const v1::JobSpec& job) {
  const Section script = model.Enter("torchscript");
  script.Text("path", job.model().torchscript().path(), kMaxPathBytes);
  script.Check("input_shape", kSize);
  script.Require(job.model().torchscript().input_shape_size() <= 8, "input_shape",
                 "may have at most 8 dimensions.");
  model.Forbid({"init_from"}, "the module's file has its starting weights. Remove it.");
  model.Require(!job.model().activation_checkpointing(), "activation_checkpointing",
                "a module is one block, so it would save nothing. Remove it.");
}

}  // namespace

bool IsDropoutField(std::string_view name) {
  return name.ends_with("_pdrop") || name.ends_with("_dropout");
}

void ResolveModel(const Section& model, const v1::JobSpec& job) {
  const std::string kind = model.Choose();
  if (model.Has("pretrained")) {
    ResolvePretrained(model, kind, job);
  } else if (IsLanguageModel(job)) {
    const Section config = model.Enter(kind);
    if (kind == "gpt2") ResolveGpt2(config, job.model().gpt2());
    if (kind == "llama") ResolveLlama(config, job.model().llama());
  }
  if (kind == "external") ResolveExternal(model, job);
  if (kind == "torchscript") ResolveTorchScript(model, job);
  if (kind == "mlp") {
    const Section mlp = model.Enter(kind);
    mlp.Numbers("hidden", {128, 128}, kSize);
    mlp.Require(job.model().mlp().hidden_size() <= kMaxLayers, "hidden",
                absl::StrCat("may have at most ", kMaxLayers, " layers."));
    mlp.Number("dropout", 0.2, kBelowOne);
  }
  if (model.Has("init_from")) model.Text("init_from", job.model().init_from(), kMaxPathBytes);
  if (HasOptimizer(job)) model.Flag("activation_checkpointing", false);
}

}  // namespace regatta
