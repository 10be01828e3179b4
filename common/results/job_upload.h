// The files that travel with a job: its TorchScript module, or its script and what that lists.
// Each is one U8 tensor, after those of `model.init_from`.
#pragma once

#include <string>
#include <vector>

#include "common/base/file.h"
#include "common/tensor/layout.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

struct UploadedFiles {
  Layout layout;
  // One for each tensor.
  std::vector<std::string> contents;
};

// `folder` is that of the job file. InvalidArgument names a file that is missing, or the limit that
// they pass.
absl::StatusOr<UploadedFiles> ReadJobFiles(const v1::JobSpec& job, const Path& folder);

// Whether any files travel with the job.
bool HasJobFiles(const v1::JobSpec& job);

// Whether this tensor of a job's upload is a file, and not one of `model.init_from`.
bool IsJobFile(const v1::JobSpec& job, const TensorInfo& tensor);

// "sha256:...", of the files' names and contents and of which one the job starts from. It is what a
// site's policy lists.
std::string DigestOfCode(const v1::JobSpec& job, const Layout& files,
                         const std::vector<std::string>& contents);

// InvalidArgument unless an upload, which may be empty, has what the job names and nothing else.
absl::Status CheckJobUpload(const v1::JobSpec& job, const Layout& layout);

}  // namespace regatta
