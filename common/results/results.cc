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

// The summary comes first, as it marks a folder as ours.
constexpr std::array kDescriptionFiles = {kSummaryFile, kMetricsFile, kJobFile, kPreprocessFile};

absl::Status WouldReplace(const Path& path) {
  return absl::InvalidArgumentError(
      absl::StrCat("--out: the results would replace ", path.string(), ". Choose another folder."));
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
  if (!IsLanguageModel(job) && !job.model().has_external() &&
      (!job.data().has_synthetic() || job.data().has_normalize())) {
    RETURN_IF_ERROR(WriteWholeFile(folder / kPreprocessFile, Preprocessing(header)));
  }
  return WriteWholeFile(folder / kSummaryFile, PrintMessage(header.status(), JsonStyle::kReport));
}

// Gives each client a folder of its own in `staging`, in place of the one file.
absl::Status SplitClients(const v1::JobSpec& job, const v1::Model& architecture,
                          const Path& staging) {
  const ScratchPath all(staging / kModelFile);
  for (uint32_t client = 0; client < job.workers().count(); ++client) {
    const Path folder = staging / ClientName(client);
    ASSIGN_OR_RETURN(TensorReader file, TensorReader::OpenStored(all.path()));
    Splice own;
    own.Add(std::move(file), [&](TensorInfo& tensor) { return StripClientPrefix(client, tensor); });
    RETURN_IF_ERROR(MakeFolders(folder));
    RETURN_IF_ERROR(own.Write(folder / kModelFile));
    RETURN_IF_ERROR(
        AddModelForms({job, architecture, client, !KeepsTensorsBack(job, client)}, folder));
  }
  return absl::OkStatus();
}

// An earlier run may have had more of them.
absl::Status MoveClients(const Path& staging, const Path& folder) {
  for (uint32_t client = 0;; ++client) {
    const Path from = staging / ClientName(client);
    const Path to = folder / ClientName(client);
    if (!Exists(from) && !Exists(to / kModelFile)) return absl::OkStatus();
    RETURN_IF_ERROR(MakeFolders(to));
    RETURN_IF_ERROR(MoveModelFiles(from, to));
    std::error_code unless_empty;
    std::filesystem::remove(to, unless_empty);
  }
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

absl::Status CheckResultsFolder(const Path& folder, const v1::JobSpec& job, const Path& init_from) {
  if (std::error_code missing; Exists(folder) && !std::filesystem::is_directory(folder, missing)) {
    return absl::InvalidArgumentError("--out: " + folder.string() + " is not a folder.");
  }
  std::vector<Path> places = {folder};
  for (uint32_t i = 0; Exists(folder / ClientName(i) / kModelFile) ||
                       (IsPersonalized(job) && i < job.workers().count());
       ++i)
    places.push_back(folder / ClientName(i));
  const bool ours = Exists(folder / kSummaryFile);
  if (job.model().has_torchscript() && !ours && Exists(folder / kModuleFile))
    return WouldReplace(folder / kModuleFile);
  for (const Path& place : places) {
    if (NeedsConfig(job) && Exists(place / kConfigFile) && !HasOurConfig(place))
      return WouldReplace(place / kConfigFile);
    for (const char* name : kModelFiles) {
      if (!ours && Exists(place / name)) return WouldReplace(place / name);
      if (std::error_code absent; std::filesystem::equivalent(init_from, place / name, absent))
        return WouldReplace(job.model().has_torchscript() ? "model.torchscript"
                                                          : "model.init_from");
    }
  }
  for (const char* name : kDescriptionFiles) {
    if (!ours && Exists(folder / name)) return WouldReplace(folder / name);
  }
  return absl::OkStatus();
}

bool HasModel(const Path& folder) {
  return Exists(folder / kModelFile) || Exists(folder / ClientName(0) / kModelFile);
}

absl::Status PublishResults(const v1::DownloadHeader& header, const Path& staging,
                            const Path& folder) {
  const v1::JobSpec& job = header.job();
  RETURN_IF_ERROR(CheckResultsFolder(folder, job));
  const v1::Model& architecture =
      header.data().has_architecture() ? header.data().architecture() : job.model();
  if (job.model().has_torchscript()) RETURN_IF_ERROR(TakeModuleOut(staging));
  RETURN_IF_ERROR(IsPersonalized(job) ? SplitClients(job, architecture, staging)
                                      : AddModelForms({job, architecture}, staging));
  RETURN_IF_ERROR(WriteDescriptions(header, staging));
  for (const char* name : kDescriptionFiles) RETURN_IF_ERROR(ReplaceFile(staging, folder, name));
  if (job.model().has_torchscript()) RETURN_IF_ERROR(ReplaceFile(staging, folder, kModuleFile));
  RETURN_IF_ERROR(MoveClients(staging, folder));
  return MoveModelFiles(staging, folder);
}

absl::Status WriteSummaryAlone(const v1::JobStatus& status, const Path& folder) {
  if (HasModel(folder)) return absl::OkStatus();
  return WriteWholeFile(folder / kSummaryFile, PrintMessage(status, JsonStyle::kReport));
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
  if (Exists(first / kAdapterFile)) {
    return absl::StrCat(text, "Adapter for PEFT or `worker merge`: ", first.string(), others, "\n");
  }
  return absl::StrCat(
      text, job.model().has_lora() ? "Adapters: " : "Model: ", (first / "model.pt").string(),
      " and ", (first / kModelFile).string(), others, "\n");
}

}  // namespace regatta
