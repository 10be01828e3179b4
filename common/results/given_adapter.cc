#include "common/results/given_adapter.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/adapters.h"
#include "common/json/document.h"
#include "common/results/model_files.h"

namespace regatta {
namespace {

constexpr size_t kMaxAdapterConfigBytes = 1 << 20;
// PEFT's settings that change what an adapter computes, and that `model.lora` does not have.
constexpr std::array kForeignSettings = {
    "rank_pattern", "alpha_pattern",     "use_dora",
    "use_qalora",   "layer_replication", "alora_invocation_tokens",
    "use_bdlora",   "arrow_config",      "kasa_config"};
// If `init_lora_weights` names one of these methods, the adapter belongs on base weights that PEFT
// has changed.
constexpr std::array kChangingStarts = {"pissa", "olora", "corda", "astra", "loftq", "lora_ga"};

absl::Status CheckPlainLora(Json& config) {
  const auto refuse = [&](const char* key) {
    return absl::InvalidArgumentError(absl::StrCat(
        "its ", key, " is ", Printable(config[key].dump(), 60), ", which model.lora cannot follow.",
        " Merge it into its base with PEFT, and name that folder in model.pretrained."));
  };
  if (config["peft_type"] != "LORA") return refuse("peft_type");
  for (const char* key : kForeignSettings) {
    if (!config[key].empty() && config[key] != false) return refuse(key);
  }
  const std::string start = config["init_lora_weights"].dump();
  const auto named = [&](const char* word) { return absl::StrContainsIgnoreCase(start, word); };
  return std::ranges::any_of(kChangingStarts, named) ? refuse("init_lora_weights")
                                                     : absl::OkStatus();
}

absl::Status CheckAdapterConfig(const v1::Lora& lora, const Path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, kMaxAdapterConfigBytes));
  ASSIGN_OR_RETURN(Json config, ParseDocument(text));
  if (!config.is_object() || !config["r"].is_number_unsigned() || !config["lora_alpha"].is_number())
    return absl::InvalidArgumentError("it lacks r or lora_alpha, so it is not a LoRA adapter's.");
  RETURN_IF_ERROR(CheckPlainLora(config));
  const double rank = config["r"];
  const bool rooted = config["use_rslora"] == true;
  const double scale = config["lora_alpha"].get<double>() / (rooted ? std::sqrt(rank) : rank);
  if (rank == RankOf(lora, 0) && std::abs(scale / ScaleOf(lora, 0) - 1) < 1e-6)
    return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the adapter has the rank ", rank, " and the scale ", scale, ", but the job has ",
      RankOf(lora, 0), " and ", ScaleOf(lora, 0), R"(. In model.lora, set "ranks": [)", rank,
      R"(], "alpha": )", config["lora_alpha"].dump(), R"(, "scaling": ")",
      rooted ? "sqrt_rank" : "rank", R"(".)"));
}

}  // namespace

absl::Status CheckGivenAdapter(const v1::JobSpec& job, const TensorReader& file) {
  const Path config = file.path().parent_path() / kAdapterConfigFile;
  if (!job.model().has_lora() || !Exists(config)) return absl::OkStatus();
  absl::Status fit = CheckAdapterConfig(job.model().lora(), config);
  if (fit.ok()) return fit;
  return absl::InvalidArgumentError(absl::StrCat(config.string(), ": ", fit.message()));
}

}  // namespace regatta
