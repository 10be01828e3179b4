#include "worker/native/commands/predict.h"

#include "common/base/command_line.h"
#include "common/base/process.h"
#include "common/base/status_macros.h"
#include "worker/daemon/device.h"
#include "worker/daemon/trainer_child.h"
#include "worker/daemon/training_flags.h"

namespace regatta {
namespace {

absl::Status Start(internal::PredictOrder& order, const TrainingFlags& flags,
                   bool allow_torchscript) {
  if (order.input().empty() || order.out().empty())
    return absl::InvalidArgumentError("predict needs --input FILE and --out FILE.");
  ASSIGN_OR_RETURN(*order.mutable_config(), flags.Resolve(".", 0, UsableCores()));
  order.mutable_config()->set_allow_torchscript(allow_torchscript);
  return BecomeTrainer("predict", order.config(), order);
}

}  // namespace

int Predict(int argc, char** argv) {
  internal::PredictOrder order;
  TrainingFlags flags;
  if (!BuildHasCuda()) flags.device = "cpu";
  bool allow_torchscript = false;
  Command command("worker predict", "Applies a trained model to new data, and writes a CSV file.",
                  "  worker predict runs/penguins --input new.csv --out species.csv\n"
                  "  worker predict runs/boats --input photos/ --out kinds.csv");
  command.Add("results", order.mutable_results(), "A folder of results, or a client's within one")
      .Add("--input", order.mutable_input(),
           "A file or a folder, of the kind that the job trained on")
      .Add("--out", order.mutable_out(), "The CSV file to write")
      .AddSetting("--allow-torchscript", &allow_torchscript,
                  "Run the code of the results' module.pt")
      .AddSetting("--device", &flags.device, "auto, cpu, cuda or cuda:N")
      .AddSetting("--threads", &flags.threads, "Threads to compute with (default: every core)")
      .AddSetting("--cache-dir", &flags.cache_dir, "The folder for a table's cells meanwhile");
  return command.Run(argc, argv, [&] { return ExitCode(Start(order, flags, allow_torchscript)); });
}

}  // namespace regatta
