#pragma once

#include <string_view>

#include "common/base/file.h"
#include "common/tensor/layout.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// A site's own record of the jobs that it ran or refused, and of what it sent: a JSON object on
// each line. A line is written before the action that it records, and after an error that action
// must not be taken.
class SiteLog {
 public:
  // With an empty path it records nothing.
  explicit SiteLog(Path path) : path_(std::move(path)) {}

  // `digest` is that of the job's code, if it brings any.
  absl::Status Accepted(const v1::Assignment& assignment, std::string_view digest) const;
  absl::Status Refused(const v1::Assignment& assignment, std::string_view rule) const;
  // `epsilon` is that of all the site's jobs together, once this round has been sent.
  absl::Status Spends(const v1::Assignment& assignment, double epsilon) const;
  // This one line stands for all the messages that a replica sends in a mesh.
  absl::Status JoinsMesh(const v1::Assignment& assignment) const;
  absl::Status Sent(const v1::Assignment& assignment, const v1::TaskResult& result,
                    const Layout& tensors) const;
  absl::Status Failed(const v1::Assignment& assignment, std::string_view error) const;

 private:
  Path path_;
};

}  // namespace regatta
