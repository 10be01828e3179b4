#include "coordinator/cli/download.h"

#include <iostream>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/script_files.h"
#include "common/json/print_message.h"
#include "common/results/results.h"
#include "common/tensor/stream.h"

namespace regatta {
namespace {

// Writes the metrics and the model that follow the header. The attachments come last.
absl::Status ReceiveBody(grpc::ClientReader<v1::DownloadResponse>& reader,
                         const v1::DownloadHeader& header, const Path& folder,
                         Attachments& attachments) {
  ASSIGN_OR_RETURN(const Layout layout, FromProto(header.layout()));
  ASSIGN_OR_RETURN(File metrics, File::Create(folder / kMetricsFile));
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
  const Layout model(layout.begin(), std::ranges::find_if(layout, [&](const TensorInfo& tensor) {
                       return IsAttachment(header.job(), tensor);
                     }));
  ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(folder / kModelFile, model));
  for (size_t i = model.size(); i < layout.size(); ++i) attachments[layout[i].name].clear();
  RETURN_IF_ERROR(ReceiveTensors(layout, next, [&](const v1::TensorChunk& chunk) {
    if (chunk.tensor() < model.size())
      return writer.Append(chunk.tensor(), chunk.data(), chunk.crc32());
    attachments[layout[chunk.tensor()].name] += chunk.data();
    return absl::OkStatus();
  }));
  return writer.Finish().status();
}

absl::Status Receive(const CoordinatorClient& client, const v1::DownloadRequest& request,
                     const Path& folder, v1::DownloadHeader& header, Attachments& attachments) {
  grpc::ClientContext context;
  SetTimeout(context, kTransferTimeout);
  const auto reader = client.tensor_stub().Download(&context, request);
  absl::Status received = absl::UnavailableError("the download has no header.");
  if (v1::DownloadResponse first; reader->Read(&first)) {
    header = first.header();
    received = ReceiveBody(*reader, header, folder, attachments);
  }
  return FinishReading(context, *reader, received);
}

absl::Status ReceiveOutputFiles(grpc::ClientReader<v1::DownloadResponse>& reader,
                                const Path& folder) {
  v1::DownloadResponse response;
  if (!reader.Read(&response)) return absl::UnavailableError("the download has no header.");
  ASSIGN_OR_RETURN(const Layout layout, FromProto(response.header().layout()));
  RETURN_IF_ERROR(CheckFileLayout(layout, kOutputPrefix, kMaxOutputBytes));
  // An empty file has no chunks.
  for (const TensorInfo& file : layout) {
    RETURN_IF_ERROR(MakeFolders((folder / file.name).parent_path()));
    if (file.Bytes() == 0) RETURN_IF_ERROR(WriteWholeFile(folder / file.name, ""));
  }
  absl::StatusOr<File> file;
  const auto next = [&] { return reader.Read(&response) ? &response.chunk() : nullptr; };
  return ReceiveTensors(layout, next, [&](const v1::TensorChunk& chunk) {
    if (chunk.offset() == 0) file = File::Create(folder / layout[chunk.tensor()].name);
    return file.ok() ? file->WriteAt(chunk.offset(), chunk.data()) : file.status();
  });
}

// The model is worth having without the script's files, so their loss is only a warning.
absl::Status ReceiveOutputs(const CoordinatorClient& client, v1::DownloadHeader& header,
                            const Path& folder) {
  v1::DownloadRequest request;
  request.set_job_id(header.status().id());
  request.set_round(header.status().round());
  request.set_outputs(true);
  absl::Status received = client.Retry([&] {
    grpc::ClientContext context;
    SetTimeout(context, kTransferTimeout);
    const auto reader = client.tensor_stub().Download(&context, request);
    return FinishReading(context, *reader, ReceiveOutputFiles(*reader, folder));
  });
  if (!absl::IsDataLoss(received)) return received;
  Discard(folder / kOutputFolder);
  header.add_warnings(absl::StrCat("there is no out/, as the script's files are damaged (",
                                   received.message(), ")"));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::DownloadHeader> StageResults(const CoordinatorClient& client,
                                                const v1::DownloadRequest& request,
                                                const Path& folder) {
  v1::DownloadHeader header;
  Attachments attachments;
  RETURN_IF_ERROR(
      client.Retry([&] { return Receive(client, request, folder, header, attachments); }));
  if (header.outputs()) RETURN_IF_ERROR(ReceiveOutputs(client, header, folder));
  RETURN_IF_ERROR(CompleteResults(header, std::exchange(attachments, {}), folder));
  for (const std::string& warning : header.warnings()) {
    std::cerr << "warning: " << Printable(warning) << ". This is round " << header.status().round()
              << ".\n";
  }
  const uint64_t best_round = header.best_round();
  if (request.has_round() || request.best() || best_round == 0 ||
      best_round >= header.status().round())
    return header;
  v1::DownloadRequest of_best = request;
  of_best.set_round(best_round);
  RETURN_IF_ERROR(MakeFolders(folder / kBestFolder));
  const absl::Status best = StageResults(client, of_best, folder / kBestFolder).status();
  // The best round may be damaged, or a running job may have replaced it meanwhile. Either is only
  // a warning.
  if (!absl::IsDataLoss(best) && !absl::IsNotFound(best)) RETURN_IF_ERROR(best);
  if (best.ok()) return header;
  Discard(folder / kBestFolder);
  std::cerr << "warning: there is no best/ beside it: " << Printable(best.message()) << '\n';
  return header;
}

}  // namespace regatta
