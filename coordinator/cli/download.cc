#include "coordinator/cli/download.h"

#include <array>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/json/document.h"
#include "common/json/print_message.h"
#include "common/tensor/stream.h"
#include "coordinator/cli/torch_archive.h"

namespace regatta {
namespace {

constexpr const char* kPreprocessFile = "preprocess.json";
// The summary comes first, as it marks a folder as ours. The model comes last, as it marks a run as
// complete.
constexpr std::array kResultFiles = {kSummaryFile, "model.pt",      "metrics.jsonl",
                                     "job.json",   kPreprocessFile, kModelFile};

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

// Writes the metrics and the model that follow the header.
absl::Status ReceiveBody(grpc::ClientReader<v1::DownloadResponse>& reader,
                         const v1::DownloadHeader& header, const Path& folder) {
  ASSIGN_OR_RETURN(const Layout layout, FromProto(header.layout()));
  ASSIGN_OR_RETURN(File metrics, File::Create(folder / "metrics.jsonl"));
  v1::DownloadResponse response;
  bool more = false;
  for (uint64_t end = 0; (more = reader.Read(&response)) && response.has_metrics();) {
    const std::string line = PrintMessage(response.metrics(), JsonStyle::kReportLine);
    RETURN_IF_ERROR(metrics.WriteAt(std::exchange(end, end + line.size()), line));
  }
  bool first = true;
  const auto next = [&] {
    if (!std::exchange(first, false)) more = more && reader.Read(&response);
    return more ? &response.chunk() : nullptr;
  };
  return ReceiveFile(layout, next, folder / kModelFile).status();
}

absl::Status Receive(const Client& client, const v1::DownloadRequest& request, const Path& folder,
                     v1::DownloadHeader& header) {
  grpc::ClientContext context;
  SetTimeout(context, kTransferTimeout);
  const auto reader = client.stub().Download(&context, request);
  absl::Status received = absl::UnavailableError("the download has no header.");
  if (v1::DownloadResponse first; reader->Read(&first)) {
    header = first.header();
    received = ReceiveBody(*reader, header, folder);
  }
  return FinishReading(context, *reader, received);
}

absl::Status WriteDescriptions(const v1::DownloadHeader& header, const Path& folder) {
  RETURN_IF_ERROR(
      WriteWholeFile(folder / "job.json", PrintMessage(header.job(), JsonStyle::kSettings)));
  if (!header.job().data().has_synthetic() || header.job().data().has_normalize()) {
    RETURN_IF_ERROR(WriteWholeFile(folder / kPreprocessFile, Preprocessing(header)));
  }
  return WriteWholeFile(folder / kSummaryFile, PrintMessage(header.status(), JsonStyle::kReport));
}

}  // namespace

absl::Status CheckResultsFolder(const Path& folder) {
  if (std::error_code missing; Exists(folder) && !std::filesystem::is_directory(folder, missing)) {
    return absl::InvalidArgumentError("--out: " + folder.string() + " is not a folder.");
  }
  if (Exists(folder / kSummaryFile)) return absl::OkStatus();
  for (const char* name : kResultFiles) {
    if (!Exists(folder / name)) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "--out: the results would replace ", (folder / name).string(), ". Choose another folder."));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::JobStatus> DownloadResults(const Client& client,
                                              const v1::DownloadRequest& request,
                                              const Path& folder) {
  RETURN_IF_ERROR(CheckResultsFolder(folder));
  RETURN_IF_ERROR(client.CallForJob(&Client::Stub::GetJob, request.job_id()).status());
  const ScratchPath staging(folder / absl::StrCat(".download-", absl::Hex(UniqueNumber())));
  RETURN_IF_ERROR(MakeFolders(staging.path()));
  v1::DownloadHeader header;
  RETURN_IF_ERROR(client.Retry([&] { return Receive(client, request, staging.path(), header); }));
  for (const std::string& warning : header.warnings()) {
    std::cerr << "warning: " << Printable(warning) << ". This is round " << header.status().round()
              << ".\n";
  }
  ASSIGN_OR_RETURN(const TensorReader model, TensorReader::OpenStored(staging.path() / kModelFile));
  RETURN_IF_ERROR(WriteTorchArchive(model, staging.path() / "model.pt"));
  RETURN_IF_ERROR(WriteDescriptions(header, staging.path()));
  for (const char* name : kResultFiles) {
    if (Exists(staging.path() / name)) {
      RETURN_IF_ERROR(Publish(staging.path() / name, folder / name));
    } else {
      Discard(folder / name);
    }
  }
  return header.status();
}

}  // namespace regatta
