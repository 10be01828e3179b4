#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace regatta {

struct RunOptions {
  std::string job_file;
  std::vector<std::string> overrides;
  std::optional<uint32_t> workers;
  std::optional<uint32_t> processes;
  std::optional<uint32_t> threads;
  // If empty, the workers choose their device.
  std::string device;
  bool plain = false;
  std::string data_dir;
  std::string out;
  bool overwrite = false;
  // The interpreter for a script. If empty, the workers choose it.
  std::string python;
  // An inherited socket to the caller: a script that is running already, and is to be the job's
  // only process.
  std::optional<uint32_t> caller;
};

// `coordinator run`: a whole cluster on this machine, for one job. Its state stays in the output
// folder until the job succeeds, so the same command goes on after a crash or Ctrl-C. Gives the
// exit code.
int RunJob(RunOptions options);

}  // namespace regatta
