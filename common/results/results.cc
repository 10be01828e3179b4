#include "common/results/results.h"

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/adapters.h"
#include "common/job/evaluation.h"
#include "common/job/traits.h"
#include "common/json/document.h"
#include "common/json/print_message.h"
#include "common/results/module_file.h"
#include "common/tensor/splice.h"

namespace regatta {
namespace {

bool HasPreprocessing(const v1::JobSpec& job) {
  return !IsLanguageModel(job) && !job.model().has_external() &&
         (!job.data().has_synthetic() || job.data().has_normalize());
}

// How a raw sample becomes the model's input: (x / divide_by - mean) / std.
std::string Preprocessing(const v1::DownloadHeader& header) {
  const v1::Data& data = header.job().data();
  const auto list = [](const auto& values, double fallback) {
    return values.empty() ? Json::array({fallback})
                          : Json(std::vector(values.begin(), values.end()));
  };
  const v1::DataSummary& agreed = header.data();
  Json json = {{"input_shape", list(header.input_shape(), 1)},
               {"classes", header.classes()},
               {"divide_by", agreed.pixels() || data.has_idx() || data.has_builtin() ? 255 : 1},
               {"mean", list(data.normalize().mean(), 0)},
               {"std", list(data.normalize().std(), 1)}};
  if (agreed.targets() > 0) json["targets"] = agreed.targets();
  for (const v1::ClassName& name : agreed.class_names())
    json["class_names"].push_back(name.spelling());
  if (agreed.has_table())
    json["table"] = Json::parse(PrintMessage(agreed.table(), JsonStyle::kSettings));
  return json.dump(2) + "\n";
}

absl::Status WriteDescriptions(const v1::DownloadHeader& header, const Path& folder) {
  const v1::JobSpec& job = header.job();
  RETURN_IF_ERROR(WriteWholeFile(folder / kJobFile, PrintMessage(job, JsonStyle::kSettings)));
  if (HasPreprocessing(job)) {
    RETURN_IF_ERROR(WriteWholeFile(folder / kPreprocessFile, Preprocessing(header)));
  }
  return WriteWholeFile(folder / kSummaryFile, PrintMessage(header.status(), JsonStyle::kReport));
}

// Gives each client a folder of its own in `staging`, in place of the one file.
absl::Status SplitClients(ModelSource source, const Path& staging) {
  const v1::JobSpec& job = source.job;
  const ScratchPath all(staging / kModelFile);
  for (uint32_t client = 0; client < job.workers().count(); ++client) {
    const Path folder = staging / ClientName(client);
    ASSIGN_OR_RETURN(TensorReader file, TensorReader::OpenStored(all.path()));
    Splice own;
    own.Add(std::move(file), [&](TensorInfo& tensor) { return StripClientPrefix(client, tensor); });
    RETURN_IF_ERROR(MakeFolders(folder));
    RETURN_IF_ERROR(own.Write(folder / kModelFile));
    source.client = client;
    source.whole = !KeepsTensorsBack(job, client);
    RETURN_IF_ERROR(AddModelForms(source, folder));
  }
  return absl::OkStatus();
}

// "Client 0: perplexity 31.20, from 80.11".
std::string DescribeClients(const v1::JobStatus& status) {
  std::string text;
  const auto& before = status.initial_eval().clients();
  for (const v1::ClientResult& client : status.eval().clients()) {
    absl::StrAppend(&text, "Client ", client.shard(), ": ", DescribeScore(client));
    const auto first = std::ranges::find(before, client.shard(), &v1::ClientResult::shard);
    if (first != before.end()) absl::StrAppend(&text, ", from ", DescribeScore(*first));
    text += "\n";
  }
  return text;
}

}  // namespace

std::vector<Path> ResultNames(const v1::JobSpec& job) {
  std::vector<Path> names = {kSummaryFile, kMetricsFile, kJobFile};
  if (HasPreprocessing(job)) names.emplace_back(kPreprocessFile);
  // Results of format 1 have one module for all the clients.
  if (job.model().has_torchscript() && IsPersonalized(job)) names.emplace_back(kModuleFile);
  for (uint32_t client = 0; client < (IsPersonalized(job) ? job.workers().count() : 1); ++client) {
    const Path place = IsPersonalized(job) ? ClientName(client) : "";
    for (const std::string_view name : kModelFiles) {
      if (job.model().has_lora() || !name.starts_with("adapter_")) names.push_back(place / name);
    }
    if (NeedsConfig(job)) names.push_back(place / kConfigFile);
    if (job.model().has_torchscript())
      names.insert(names.end(), {place / kModuleFile, place / kPackedModuleFile});
    if (!job.model().has_pretrained()) continue;
    for (const std::string& name : InheritedFiles()) names.push_back(place / name);
  }
  return names;
}

absl::Status CompleteResults(const v1::DownloadHeader& header, const Attachments& attachments,
                             const Path& folder) {
  const v1::JobSpec& job = header.job();
  const v1::Model& architecture =
      header.data().has_architecture() ? header.data().architecture() : job.model();
  const ModelSource source{
      .job = job, .architecture = architecture, .data = header.data(), .attachments = attachments};
  RETURN_IF_ERROR(IsPersonalized(job) ? SplitClients(source, folder)
                                      : AddModelForms(source, folder));
  return WriteDescriptions(header, folder);
}

std::string DescribeResults(const v1::JobSpec& job, const v1::JobStatus& status,
                            const Path& folder) {
  std::string text;
  if (status.has_eval()) {
    text = absl::StrCat(absl::StrReplaceAll(DescribeScore(status.eval()), {{" ", ": "}}), " on ",
                        Counted(status.eval().samples(), "test sample"), "\n");
    text[0] = absl::ascii_toupper(text[0]);
  }
  text.insert(0, DescribeClients(status));
  const Path first = IsPersonalized(job) ? folder / ClientName(0) : folder;
  const std::string others = IsPersonalized(job) ? ", and so on for each client" : "";
  if (Exists(folder / kBestFolder / kSummaryFile)) {
    absl::StrAppend(&text, "Lowest loss, in ", (folder / kBestFolder).string(), ": ",
                    DescribeEvaluation(status.best_eval()), "\n");
  }
  if (Exists(first / kPackedModuleFile)) {
    absl::StrAppend(&text, "There is no ", kModuleFile,
                    ", as the trained tensors have no place in ",
                    "the module's file. Load model.pt into your own module.\n");
  }
  if (Exists(first / kAdapterFile)) {
    return absl::StrCat(text, "Adapter for PEFT or `worker merge`: ", first.string(), others, "\n");
  }
  return absl::StrCat(
      text, job.model().has_lora() ? "Adapters: " : "Model: ", (first / "model.pt").string(),
      " and ", (first / kModelFile).string(), others, "\n");
}

}  // namespace regatta
