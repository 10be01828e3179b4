#include "coordinator/cli/download.h"

#include <iostream>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/json/print_message.h"
#include "common/results/results.h"
#include "common/tensor/stream.h"

namespace regatta {
namespace {

// Writes the metrics and the model that follow the header.
absl::Status ReceiveBody(grpc::ClientReader<v1::DownloadResponse>& reader,
                         const v1::DownloadHeader& header, const Path& folder) {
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

}  // namespace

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
  RETURN_IF_ERROR(PublishResults(header, staging.path(), folder));
  return header.status();
}

}  // namespace regatta
