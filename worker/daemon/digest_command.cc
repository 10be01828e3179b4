#include "worker/daemon/digest_command.h"

#include <iostream>

#include "common/base/command_line.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/job_file.h"
#include "common/results/job_upload.h"

namespace regatta {
namespace {

absl::Status PrintDigestOf(const Path& job_file) {
  ASSIGN_OR_RETURN(const v1::JobSpec job, LoadJobFile(job_file, {}));
  if (!HasJobFiles(job))
    return absl::InvalidArgumentError(
        "this job brings no script, Flower app or TorchScript module.");
  ASSIGN_OR_RETURN(const UploadedFiles files, ReadJobFiles(job, job_file.parent_path()));
  for (const TensorInfo& file : files.layout)
    std::cerr << Printable(file.name) << " (" << FormatBytes(file.Bytes()) << ")\n";
  std::cout << DigestOfCode(job, files.layout, files.contents) << '\n';
  return absl::OkStatus();
}

}  // namespace

int PrintCodeDigest(int argc, char** argv) {
  std::string job_file;
  Command command("worker digest",
                  "Lists the code that a job brings, and prints its digest for a policy's scripts.",
                  "  worker digest job.json");
  command.Add("job", &job_file, "The job file");
  return command.Run(argc, argv, [&] { return ExitCode(PrintDigestOf(job_file)); });
}

}  // namespace regatta
