#include "common/job/resolve_workload.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

constexpr size_t kMaxPathBytes = 4096;
constexpr int kMaxLayers = 256;
// With three tensors of optimiser state for each, a checkpoint stays within 1 TiB.
constexpr double kMaxParameters = 6e10;
constexpr double kMaxSyntheticValues = 1 << 30;

void ResolveGpt2(const Section& gpt2, const v1::Model::Gpt2& config) {
  const double vocabulary = gpt2.Number("vocab_size", 50257, {.low = 2, .high = 1 << 24});
  const double positions = gpt2.Number("n_positions", 1024, kSize);
  const double width = gpt2.Number("n_embd", 768, kSize);
  const double layers = gpt2.Number("n_layer", 12, {.low = 1, .high = kMaxLayers});
  gpt2.Number("n_head", 12, kSize);
  gpt2.Require(config.n_head() == 0 || config.n_embd() % config.n_head() == 0, "n_head",
               absl::StrCat("must divide n_embd, which is ", config.n_embd(), ", but is ",
                            config.n_head(), "."));
  const double inner =
      gpt2.Number("n_inner", 4 * std::min(width, kSize.high), {.low = 1, .high = 4 * kSize.high});
  for (const char* name : {"resid_pdrop", "embd_pdrop", "attn_pdrop"}) {
    gpt2.Number(name, 0.1, kBelowOne);
  }
  gpt2.Number("layer_norm_epsilon", 1e-5, kPositive);
  gpt2.Number("initializer_range", 0.02, kNotNegative);
  gpt2.Require(
      width * (vocabulary + positions + layers * (4 * width + 2 * inner)) <= kMaxParameters, "",
      "would have over 60 billion parameters. Make it narrower or shallower.");
}

void ResolveSynthetic(const Section& synthetic, const v1::JobSpec& job) {
  double values = synthetic.Number("samples", 1000, {.low = 2, .high = kCount.high});
  if (IsLanguageModel(job)) {
    for (const char* name : {"shape", "classes"}) {
      synthetic.Require(!synthetic.Has(name), name,
                        "a language model takes data.sequence_length and its vocab_size instead.");
    }
    synthetic.Require(values * job.data().sequence_length() <= kMaxSyntheticValues, "",
                      "would take more than 4 GiB. Use fewer samples.");
    return;
  }
  synthetic.Numbers("shape", {1, 28, 28}, kSize);
  synthetic.Number("classes", 10, {.low = 2, .high = 1 << 16});
  const auto& shape = job.data().synthetic().shape();
  synthetic.Require(shape.size() <= 8, "shape", "may have at most 8 dimensions.");
  for (const uint32_t size : shape) values *= size;
  synthetic.Require(values <= kMaxSyntheticValues, "",
                    "would take more than 4 GiB. Use fewer samples or a smaller shape.");
  if (job.model().has_cnn()) {
    synthetic.Require(shape.size() == 3 && shape[1] >= 4 && shape[2] >= 4, "shape",
                      "the cnn takes [channels, height, width], at least 4 by 4.");
  }
  synthetic.Require(shape.size() == 3 || !job.model().has_resnet50(), "shape",
                    "resnet50 takes [channels, height, width].");
}

void ResolveNormalize(const Section& normalize, const v1::Data& data) {
  normalize.Numbers("mean", {0}, kFinite);
  normalize.Numbers("std", {1}, kPositive);
  const auto& shape = data.synthetic().shape();
  const int channels = shape.empty() ? 1 : static_cast<int>(shape[0]);
  const auto check = [&](std::string_view name, int size) {
    normalize.Require(size == 1 || size == channels, name,
                      absl::StrCat("has ", size, " values, but the data has ",
                                   Counted(channels, "channel"), "."));
  };
  check("mean", data.normalize().mean_size());
  check("std", data.normalize().std_size());
}

void CheckDataPath(const Section& source, std::string_view name, const std::string& path,
                   const v1::JobSpec& job) {
  source.Text(name, path, kMaxPathBytes);
  source.Require(IsLocal(job) || !absl::StrContains(path, kShardPlaceholder), name,
                 R"({shard} needs "partition": {"local": {}}.)");
}

void ResolveTokens(const Section& tokens, const v1::JobSpec& job) {
  const v1::Data::Tokens& settings = job.data().tokens();
  tokens.Require(IsLanguageModel(job), "", "only a language model, such as gpt2, takes tokens.");
  CheckDataPath(tokens, "path", settings.path(), job);
  if (settings.has_test_path()) CheckDataPath(tokens, "test_path", settings.test_path(), job);
  tokens.Word("dtype", {"uint16", "uint32", "uint8"});
}

void ResolveSequences(const Section& data, const v1::JobSpec& job) {
  data.Require(job.data().has_tokens() || job.data().has_synthetic(), "",
               "a language model takes tokens or synthetic data.");
  const uint32_t positions = job.model().gpt2().n_positions();
  data.Require(data.Number("sequence_length", positions, kSize) <= positions, "sequence_length",
               absl::StrCat("must be at most the model's n_positions, which is ", positions, "."));
  data.Require(!data.Has("normalize"), "normalize", "tokens are not normalised. Remove it.");
  data.Require(!job.data().partition().has_dirichlet(), "partition",
               "text has no classes for dirichlet to split. Use local files.");
}

}  // namespace

void ResolveModel(const Section& model, const v1::JobSpec& job) {
  const std::string kind = model.Choose();
  if (kind == "gpt2") {
    const Section gpt2 = model.Enter(kind);
    ResolveGpt2(gpt2, job.model().gpt2());
  }
  if (kind == "mlp") {
    const Section mlp = model.Enter(kind);
    mlp.Numbers("hidden", {128, 128}, kSize);
    mlp.Require(job.model().mlp().hidden_size() <= kMaxLayers, "hidden",
                absl::StrCat("may have at most ", kMaxLayers, " layers."));
    mlp.Number("dropout", 0.2, kBelowOne);
  }
  if (model.Has("init_from")) model.Text("init_from", job.model().init_from(), kMaxPathBytes);
  model.Flag("activation_checkpointing", false);
}

void ResolveData(const Section& data, const v1::JobSpec& job) {
  const std::string kind = data.Choose();
  const Section partition = data.Enter("partition");
  if (partition.Choose("strided") == "dirichlet") {
    partition.Enter("dirichlet").Number("alpha", 0.5, {.low = 1e-6, .high = 1e9});
  }
  if (IsLanguageModel(job)) ResolveSequences(data, job);
  if (kind == "builtin") data.Word("builtin", {"mnist", "fashion_mnist"});
  if (kind == "synthetic") ResolveSynthetic(data.Enter(kind), job);
  if (kind == "idx") CheckDataPath(data.Enter(kind), "path", job.data().idx().path(), job);
  if (kind == "tokens") ResolveTokens(data.Enter(kind), job);
  data.Require(IsLanguageModel(job) || !data.Has("sequence_length"), "sequence_length",
               "only a language model takes sequences. Remove it.");
  if (data.Has("normalize")) ResolveNormalize(data.Enter("normalize"), job.data());
  data.Check("limit", {.low = 1});
}

}  // namespace regatta
