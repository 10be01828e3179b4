#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "regatta/internal/launch.pb.h"

namespace regatta {

using Environment = std::map<std::string, std::string, std::less<>>;

struct PlaceOverrides {
  // One of LauncherNames.
  std::string launcher = "auto";
  std::string master_host = {};
  std::optional<uint32_t> master_port = {};
};

std::vector<std::string> LauncherNames();

// This process's rank and the launch's size, from its launcher's variables. Where launchers nest,
// the innermost counts. RANK and WORLD_SIZE that a job script has exported give way to the launcher
// that the script uses. InvalidArgument if the variables make no sense, or would leave several
// processes each training alone.
absl::StatusOr<internal::LaunchPlace> FindPlace(const Environment& environment,
                                                const PlaceOverrides& overrides = {});

}  // namespace regatta
