#include "worker/host/welcome.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace regatta {

absl::StatusOr<internal::Welcome> WelcomeFor(const internal::Hello& hello, const Plan& plan,
                                             const internal::TrainerConfig& config) {
  if (hello.version() != REGATTA_VERSION) {
    return absl::FailedPreconditionError(absl::StrCat(
        config.python(), " has release ", Printable(hello.version(), 40),
        " of regatta-train, and the worker is ", REGATTA_VERSION, ". Install that one."));
  }
  internal::Welcome welcome;
  *welcome.mutable_job() = plan.job();
  *welcome.mutable_device() = config.script_device();
  if (!config.data_dir().empty())
    welcome.set_data_dir(std::filesystem::absolute(config.data_dir()));
  welcome.set_wants_portable_state(plan.hub_keeps_shard_states && !plan.shard_state_travels);
  welcome.set_mesh(plan.mesh);
  welcome.set_steps_together(plan.steps_together());
  welcome.set_sharded(plan.sharded);
  // Under `ddp` and `fsdp`, one site may hold most of the samples that all the ranks train in a
  // step.
  const double shares = plan.steps_together() ? plan.job().workers().count() : 1;
  const double most = static_cast<double>(plan.work.steps) * plan.job().batch_size() * shares *
                      static_cast<double>(plan.rounds);
  welcome.set_most_samples(static_cast<uint64_t>(std::min(most, 0x1p62)));
  return welcome;
}

}  // namespace regatta
