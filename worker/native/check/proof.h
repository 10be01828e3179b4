// A GPU's tuned path is used only once it has passed its check on this card, driver and build. The
// verdict is kept in the folder `gpus` of the cache.
#pragma once

#include "worker/native/check/checker.h"

namespace regatta {

// The configured device with its verdict, from the cache or else from a check. A CPU comes back as
// it is, as does a GPU that already has a `plain_reason`. FailedPrecondition if not even the plain
// path works there. Cancelled if it was interrupted.
absl::StatusOr<v1::Device> ProveDevice(const internal::TrainerConfig& config,
                                       const std::function<bool()>& interrupted);

// Checks the device whatever the cache holds, and replaces a GPU's verdict there.
absl::StatusOr<Judgement> CheckAfresh(const internal::TrainerConfig& config,
                                      const CheckWatchers& watchers);

}  // namespace regatta
