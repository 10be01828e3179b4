#include "common/results/results.h"

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/evaluation.h"
#include "common/job/traits.h"
#include "common/json/document.h"
#include "common/json/print_message.h"
#include "common/results/torch_archive.h"

namespace regatta {
namespace {

constexpr const char* kPreprocessFile = "preprocess.json";
// The summary comes first, as it marks a folder as ours. The model comes last, as it marks a run as
// complete.
constexpr std::array kResultFiles = {kSummaryFile, "model.pt",      kMetricsFile,
                                     "job.json",   kPreprocessFile, kModelFile};
// Users have files of this name too, so ours carry a mark.
constexpr const char* kConfigFile = "config.json";
constexpr const char* kConfigMark = "regatta_version";
constexpr size_t kMaxConfigBytes = 1 << 16;

bool HasOurConfig(const Path& folder) {
  const absl::StatusOr<std::string> text = ReadWholeFile(folder / kConfigFile, kMaxConfigBytes);
  return text.ok() && absl::StrContains(*text, kConfigMark);
}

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
  const Json json = {{"input_shape", list(header.input_shape(), 1)},
                     {"classes", header.classes()},
                     {"divide_by", data.has_synthetic() ? 1 : 255},
                     {"mean", list(data.normalize().mean(), 0)},
                     {"std", list(data.normalize().std(), 1)}};
  return json.dump(2) + "\n";
}

// What transformers' from_pretrained reads.
std::string TransformersConfig(const v1::Model::Gpt2& gpt2) {
  Json json = Json::parse(PrintMessage(gpt2, JsonStyle::kSettings));
  json["model_type"] = "gpt2";
  json["architectures"] = Json::array({"GPT2LMHeadModel"});
  // Its defaults for these are tokens of GPT-2's own vocabulary.
  if (gpt2.vocab_size() < 50257) json["bos_token_id"] = json["eos_token_id"] = nullptr;
  json[kConfigMark] = REGATTA_VERSION;
  return json.dump(2) + "\n";
}

absl::Status WriteDescriptions(const v1::DownloadHeader& header, const Path& folder) {
  const v1::JobSpec& job = header.job();
  RETURN_IF_ERROR(WriteWholeFile(folder / "job.json", PrintMessage(job, JsonStyle::kSettings)));
  if (IsLanguageModel(job)) {
    RETURN_IF_ERROR(WriteWholeFile(folder / kConfigFile, TransformersConfig(job.model().gpt2())));
  } else if (!job.data().has_synthetic() || job.data().has_normalize()) {
    RETURN_IF_ERROR(WriteWholeFile(folder / kPreprocessFile, Preprocessing(header)));
  }
  return WriteWholeFile(folder / kSummaryFile, PrintMessage(header.status(), JsonStyle::kReport));
}

absl::Status Replace(const Path& staging, const Path& folder, const char* name) {
  if (Exists(staging / name)) return Publish(staging / name, folder / name);
  Discard(folder / name);
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckResultsFolder(const Path& folder, const v1::JobSpec& job) {
  if (std::error_code missing; Exists(folder) && !std::filesystem::is_directory(folder, missing)) {
    return absl::InvalidArgumentError("--out: " + folder.string() + " is not a folder.");
  }
  if (IsLanguageModel(job) && Exists(folder / kConfigFile) && !HasOurConfig(folder)) {
    return WouldReplace(folder / kConfigFile);
  }
  if (Exists(folder / kSummaryFile)) return absl::OkStatus();
  for (const char* name : kResultFiles) {
    if (Exists(folder / name)) return WouldReplace(folder / name);
  }
  return absl::OkStatus();
}

absl::Status PublishResults(const v1::DownloadHeader& header, const Path& staging,
                            const Path& folder) {
  RETURN_IF_ERROR(CheckResultsFolder(folder, header.job()));
  ASSIGN_OR_RETURN(const TensorReader model, TensorReader::OpenStored(staging / kModelFile));
  RETURN_IF_ERROR(WriteTorchArchive(model, staging / "model.pt"));
  RETURN_IF_ERROR(WriteDescriptions(header, staging));
  if (IsLanguageModel(header.job()) || HasOurConfig(folder)) {
    RETURN_IF_ERROR(Replace(staging, folder, kConfigFile));
  }
  for (const char* name : kResultFiles) RETURN_IF_ERROR(Replace(staging, folder, name));
  return absl::OkStatus();
}

absl::Status WriteSummaryAlone(const v1::JobStatus& status, const Path& folder) {
  if (Exists(folder / kModelFile)) return absl::OkStatus();
  return WriteWholeFile(folder / kSummaryFile, PrintMessage(status, JsonStyle::kReport));
}

std::string DescribeResults(const v1::JobStatus& status, const Path& folder) {
  std::string text;
  if (status.has_eval()) {
    text = absl::StrCat(absl::StrReplaceAll(DescribeScore(status.eval()), {{" ", ": "}}), " on ",
                        Counted(status.eval().samples(), "test sample"), "\n");
    text[0] = absl::ascii_toupper(text[0]);
  }
  return absl::StrCat(text, "Model: ", (folder / "model.pt").string(), " and ",
                      (folder / kModelFile).string(), "\n");
}

}  // namespace regatta
