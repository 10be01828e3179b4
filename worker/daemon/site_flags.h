#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/command_line.h"
#include "regatta/internal/trainer.pb.h"

namespace regatta {

// The flags by which a daemon's owner says what jobs may read and run at the site.
struct SiteFlags {
  std::string data_dir;
  bool allow_any_path = false;
  bool allow_torchscript = false;
  bool lend_hub_login = false;
  std::optional<uint32_t> min_rows;
  // This is a list, so that an empty file name can be told from a missing flag.
  std::vector<std::string> policy;

  void AddTo(Command& command);
  // `config` has its credentials and its folders already. `own_folders` are the daemon's state and
  // credentials folders.
  absl::Status ApplyTo(const std::vector<std::string>& own_folders,
                       internal::TrainerConfig& config) const;
};

}  // namespace regatta
