#include "worker/native/commands/describe.h"

#include "common/base/command_line.h"
#include "common/base/status_macros.h"
#include "common/job/job_file.h"
#include "common/job/traits.h"
#include "common/results/given_weights.h"
#include "common/results/preprocess_file.h"
#include "regatta/internal/trainer.pb.h"
#include "worker/daemon/trainer_child.h"
#include "worker/daemon/training_flags.h"

namespace regatta {
namespace {

struct DescribeFlags {
  std::string job_file;
  std::vector<std::string> overrides;
  std::string data_dir;
  bool json = false;
  TrainingFlags training;
};

absl::Status StartDescribing(const DescribeFlags& flags) {
  internal::DescribeOrder order;
  ASSIGN_OR_RETURN(*order.mutable_job(), LoadJobFile(flags.job_file, flags.overrides));
  const v1::Model& model = order.job().model();
  if (RunsUserCode(order.job()))
    return absl::InvalidArgumentError("a script or an external model brings its own data.");
  const Path beside = std::filesystem::absolute(flags.job_file).parent_path();
  if (model.has_init_from()) {
    ASSIGN_OR_RETURN(const Path weights, FindGivenWeights(order.job(), beside));
    ASSIGN_OR_RETURN(*order.mutable_init_preprocess(), PreprocessBeside(weights));
  }
  ASSIGN_OR_RETURN(
      *order.mutable_config(),
      flags.training.Resolve(flags.data_dir.empty() ? beside.string() : flags.data_dir, 0, 1));
  order.mutable_config()->set_allow_any_path(true);
  order.set_json(flags.json);
  return BecomeTrainer("describe", order.config(), order);
}

}  // namespace

int DescribeData(int argc, char** argv) {
  DescribeFlags flags;
  flags.training.device = "cpu";
  Command command("worker describe",
                  "Reads a job's data, and prints how its samples become inputs.",
                  "  worker describe job.json --data-dir /srv/data");
  command.Add("job", &flags.job_file, "The job file")
      .Add("--set", &flags.overrides, "FIELD=VALUE, to change the job; may be repeated")
      .Add("--json", &flags.json, "Print it as the results' preprocess.json")
      .AddSetting("--data-dir", &flags.data_dir,
                  "Where data paths start (default: the job file's folder)")
      .AddSetting("--data-mirror", &flags.training.data_mirror,
                  "Where to download built-in data from")
      .AddSetting("--cache-dir", &flags.training.cache_dir,
                  "The folder for downloads, and a table's cells meanwhile");
  return command.Run(argc, argv, [&] { return ExitCode(StartDescribing(flags)); });
}

}  // namespace regatta
