#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/command_line.h"
#include "common/base/file.h"
#include "regatta/internal/trainer.pb.h"

namespace regatta {

// The flags that the daemon and `worker launch` share.
struct TrainingFlags {
  std::string device = "auto";
  std::optional<uint32_t> threads;
  std::string cache_dir = UserFolder("XDG_CACHE_HOME", ".cache");
  std::string data_mirror;
  double duty_cycle = 1;
  bool plain = false;

  void AddTo(Command& command);
  // Checks the flags, and returns a configuration that lacks only the device.
  absl::StatusOr<internal::TrainerConfig> Check(const std::string& data_dir,
                                                uint32_t usual_threads) const;
  // Finds the device for the built-in models. An error says why they cannot run here, and the
  // remedy.
  absl::StatusOr<v1::Device> FindDevice(uint32_t local_rank) const;
  // Does Check and then FindDevice. `usual_threads` applies if --threads was not given.
  absl::StatusOr<internal::TrainerConfig> Resolve(const std::string& data_dir, uint32_t local_rank,
                                                  uint32_t usual_threads) const;
};

}  // namespace regatta
