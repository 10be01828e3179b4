#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/base/command_line.h"
#include "regatta/internal/trainer.pb.h"

namespace regatta {

// The flags by which a daemon's owner says which Python scripts it runs, and how.
struct ScriptFlags {
  bool allow_scripts = false;
  // Each entry is NAME=FILE.
  std::vector<std::string> scripts;
  std::string python = "python3";
  std::string script_dir;
  std::optional<uint32_t> caller;

  void AddTo(Command& command);
  bool any() const { return allow_scripts || !scripts.empty(); }
  // Checks the flags, asks the interpreter's PyTorch which device `--device` means, and adds the
  // script capabilities to `self`.
  absl::Status ApplyTo(const std::string& device, uint32_t local_rank,
                       internal::TrainerConfig& config, v1::WorkerInfo& self) const;
};

}  // namespace regatta
