#include "common/security/roles.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr auto kOfWorkers = std::to_array<std::string_view>(
    {"/regatta.v1.HubService/Attend", "/regatta.v1.HubService/Report",
     "/regatta.v1.HubService/Fetch", "/regatta.v1.HubService/Lease",
     "/regatta.v1.HubService/Submit", "/regatta.v1.HubService/Record",
     "/regatta.v1.LighthouseService/Heartbeat", "/regatta.v1.MeshService/Replicate",
     "/regatta.v1.MeshService/Share", "/torchft.LighthouseService/Quorum",
     "/torchft.LighthouseService/Heartbeat"});

// Users may call the viewers' methods too, and admins may call all that users may.
constexpr auto kOfViewers = std::to_array<std::string_view>(
    {"/regatta.v1.CoordinatorService/GetJob", "/regatta.v1.CoordinatorService/WatchJob",
     "/regatta.v1.CoordinatorService/ListJobs", "/regatta.v1.CoordinatorService/ReadLog",
     "/regatta.v1.CoordinatorService/ReadMetrics", "/regatta.v1.CoordinatorService/ListWorkers",
     "/regatta.v1.LighthouseService/WatchView", kReadPages});

constexpr auto kOfUsers = std::to_array<std::string_view>(
    {"/regatta.v1.CoordinatorService/SubmitJob", "/regatta.v1.CoordinatorService/PauseJob",
     "/regatta.v1.CoordinatorService/ResumeJob", "/regatta.v1.CoordinatorService/CancelJob",
     "/regatta.v1.CoordinatorService/ChangeJob", "/regatta.v1.CoordinatorService/DeleteJob",
     "/regatta.v1.CoordinatorService/Download"});
constexpr auto kOfAdmins = std::to_array<std::string_view>(
    {"/regatta.v1.CoordinatorService/ReadAudit", "/regatta.v1.CoordinatorService/DrainWorker",
     "/regatta.v1.CoordinatorService/EvictWorker"});

}  // namespace

bool IsPublic(std::string_view method) { return method.starts_with("/grpc.health.v1.Health/"); }

absl::Status CheckRole(const Grant& grant, std::string_view method) {
  if (method.starts_with("/grpc.reflection.")) return absl::OkStatus();
  const auto among = [&](const auto& methods) { return std::ranges::count(methods, method) > 0; };
  const Role needed = among(kOfWorkers)   ? Role::kWorker
                      : among(kOfViewers) ? Role::kViewer
                      : among(kOfUsers)   ? Role::kUser
                                          : Role::kAdmin;
  if (needed == Role::kAdmin && !among(kOfAdmins)) {
    return absl::PermissionDeniedError(absl::StrCat("no role may call ", Quoted(method), "."));
  }
  if (grant.role == needed || (grant.role == Role::kUser && needed == Role::kViewer) ||
      (grant.role == Role::kAdmin && needed != Role::kWorker))
    return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("this is the token of ", RoleName(grant.role), " ", grant.name, ", and ",
                   method == kReadPages ? "this page" : method.substr(method.rfind('/') + 1),
                   needed == Role::kAdmin ? " needs an " : " needs a ", RoleName(needed), "'s."));
}

absl::Status CheckMayUse(const Grant& grant, std::string_view job_id, std::string_view owner) {
  if (grant.role == Role::kAdmin || owner.empty() || owner == grant.name) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat(
      "job ", job_id, " belongs to ", owner, ". Only its owner or an admin may ",
      "download, change or delete it, and this is the token of user ", grant.name, "."));
}

}  // namespace regatta
