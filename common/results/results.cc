#include "common/results/results.h"

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/adapters.h"
#include "common/job/description.h"
#include "common/job/evaluation.h"
#include "common/job/plan.h"
#include "common/json/print_message.h"
#include "common/results/module_file.h"
#include "common/tensor/splice.h"

namespace regatta {
namespace {

absl::Status WriteDescriptions(const v1::DownloadHeader& header, const Path& folder) {
  const v1::JobSpec& job = header.job();
  RETURN_IF_ERROR(WriteWholeFile(folder / kJobFile, PrintMessage(job, JsonStyle::kSettings)));
  if (const std::string text = PrintDescription(job, header.data()); !text.empty())
    RETURN_IF_ERROR(WriteWholeFile(folder / kPreprocessFile, text));
  return WriteSummary(header.status(), folder);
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

absl::Status WriteSummary(const v1::JobStatus& status, const Path& folder) {
  return WriteWholeFile(folder / kSummaryFile, PrintMessage(status, JsonStyle::kReport));
}

std::vector<Path> ResultNames(const v1::JobSpec& job) {
  const bool by_client = Plan(job).personalized();
  std::vector<Path> names = {kSummaryFile, kMetricsFile, kJobFile};
  if (!RunsUserCode(job)) names.emplace_back(kPreprocessFile);
  // Results of format 1 have one module for all the clients.
  if (job.model().has_torchscript() && by_client) names.emplace_back(kModuleFile);
  for (uint32_t client = 0; client < (by_client ? job.workers().count() : 1); ++client) {
    const Path place = by_client ? ClientName(client) : "";
    for (const std::string_view name : kModelFiles) {
      if (HasAdapters(job) || !name.starts_with("adapter_")) names.push_back(place / name);
    }
    if (NeedsConfig(job)) names.push_back(place / kConfigFile);
    if (job.model().has_torchscript())
      names.insert(names.end(), {place / kModuleFile, place / kPackedModuleFile});
    if (!IsFineTune(job)) continue;
    for (const std::string& name : InheritedFiles()) names.push_back(place / name);
  }
  return names;
}

std::vector<Path> EventFilesIn(const Path& folder) {
  std::vector<Path> files = EntriesOf(folder);
  std::erase_if(files, [](const Path& file) {
    return !file.filename().string().starts_with(kEventFilePrefix) ||
           file.extension() != kEventFileSuffix;
  });
  return files;
}

absl::Status CompleteResults(const v1::DownloadHeader& header, const Attachments& attachments,
                             const Path& folder) {
  const v1::JobSpec& job = header.job();
  const v1::Model& architecture =
      header.data().has_architecture() ? header.data().architecture() : job.model();
  const ModelSource source{
      .job = job, .architecture = architecture, .data = header.data(), .attachments = attachments};
  RETURN_IF_ERROR(Plan(job).personalized() ? SplitClients(source, folder)
                                           : AddModelForms(source, folder));
  return WriteDescriptions(header, folder);
}

std::string DescribeResults(const v1::JobSpec& job, const v1::JobStatus& status,
                            const Path& folder) {
  std::string text;
  if (status.has_eval() && IsScript(job)) {
    text = absl::StrCat("Evaluation: ", DescribeFigures(status.eval()), " on ",
                        Counted(status.eval().samples(), "test sample"), "\n");
  } else if (status.has_eval()) {
    text = absl::StrCat(absl::StrReplaceAll(DescribeScore(status.eval()), {{" ", ": "}}), " on ",
                        Counted(status.eval().samples(), "test sample"), "\n");
    text[0] = absl::ascii_toupper(text[0]);
  }
  if (const std::string others = DescribeOtherFigures(status.eval());
      !IsScript(job) && !others.empty())
    absl::StrAppend(&text, "Other figures: ", others, "\n");
  text.insert(0, DescribeClients(status));
  if (status.stopped_early()) text.insert(0, "Stopped early: " + DescribeEarlyStop(status) + ".\n");
  if (status.has_privacy())
    absl::StrAppend(&text, "Privacy: ", DescribeSpent(status.privacy()), ".\n");
  const bool by_client = Plan(job).personalized();
  const Path first = by_client ? folder / ClientName(0) : folder;
  const std::string others = by_client ? ", and so on for each client" : "";
  if (Exists(folder / kBestFolder / kSummaryFile)) {
    std::string criterion = DescribeCriterion(status.best_eval());
    criterion[0] = absl::ascii_toupper(criterion[0]);
    absl::StrAppend(&text, criterion, ", in ", (folder / kBestFolder).string(), ": ",
                    DescribeEvaluation(status.best_eval()), "\n");
  }
  if (IsScript(job) && Exists(folder / kOutputFolder))
    absl::StrAppend(&text, "The script's files: ", (folder / kOutputFolder).string(), "\n");
  if (Exists(first / kPackedModuleFile)) {
    absl::StrAppend(&text, "There is no ", kModuleFile,
                    ", as the trained tensors have no place in ",
                    "the module's file. Load model.pt into your own module.\n");
  }
  if (job.model().has_huggingface()) {
    return absl::StrCat(
        text, HasAdapters(job) ? "Adapter for `pipeline` or PEFT: " : "Model for `pipeline`: ",
        folder.string(), "\n");
  }
  if (Exists(first / kAdapterFile)) {
    return absl::StrCat(text, "Adapter for PEFT or `worker merge`: ", first.string(), others, "\n");
  }
  return absl::StrCat(
      text, job.model().has_lora() ? "Adapters: " : "Model: ", (first / "model.pt").string(),
      " and ", (first / kModelFile).string(), others, "\n");
}

}  // namespace regatta
