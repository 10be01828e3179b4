// Writes a model's logits and gradients, for the tests to compare with PyTorch's.
//
// model_probe JOB.json WEIGHTS BATCH OUT. BATCH has the tensors "inputs" and "labels". WEIGHTS may
// be "-", for the starting ones.
#include <ATen/Context.h>
#include "common/base/command_line.h"
#include "common/base/status_macros.h"
#include "common/job/job_file.h"
#include "worker/daemon/device.h"
#include "worker/native/training/bundle.h"
#include "worker/native/training/learner.h"
#include "worker/native/training/runtime.h"
#include "worker/native/training/state.h"
#include "worker/native/training/workload.h"

namespace regatta {
namespace {

absl::Status Probe(std::span<char*> paths) {
  PrepareRuntime(1);
  ASSIGN_OR_RETURN(const v1::JobSpec job, LoadJobFile(paths[0], {}));
  internal::TrainerConfig config;
  config.set_data_dir(Path(paths[0]).parent_path());
  config.set_cache_dir(Path(paths[0]).parent_path() / "cache");
  ASSIGN_OR_RETURN(const Workload workload, LoadWorkload(job, config, 0, [] {}));
  ASSIGN_OR_RETURN(const v1::Device device,
                   ChooseDevice("auto", {ProbeCpu(), ProbeGpus(), BuildHasCuda()}, 0));
  ASSIGN_OR_RETURN(const auto learner,
                   Learner::Create(workload.spec, workload.summary, device, workload.files()));
  if (std::string_view(paths[1]) != "-") {
    ASSIGN_OR_RETURN(TensorReader weights, TensorReader::OpenGiven(paths[1]));
    RETURN_IF_ERROR(LoadState(BundleOf(std::move(weights)), learner->model_state()));
  }
  ASSIGN_OR_RETURN(TensorReader file, TensorReader::OpenGiven(paths[2]));
  const Bundle given = BundleOf(std::move(file));
  const Batch batch{given.read(0)->to(learner->device()), given.read(1)->to(learner->device())};

  const Model& model = learner->model();
  at::Tensor x = batch.inputs;
  for (const Model::Stage& stage : model.stages()) x = stage.run(x, Mode::kEvaluate).detach();
  State found = {{"logits", model.Logits(x)}};
  at::Generator generator = at::globalContext().defaultGenerator(learner->device());
  generator.set_current_seed(job.seed());
  const PassOptions options{.recompute = job.model().activation_checkpointing(),
                            .weight = 1 / static_cast<double>(batch.inputs.size(0))};
  ASSIGN_OR_RETURN(const at::Tensor loss_sum, TrainingPass(model, batch, options));
  found.push_back({"loss", loss_sum.mul(options.weight).to(at::kFloat)});
  for (const auto& [name, value, role, aliases] : model.state()) {
    found.push_back({name, role == v1::TENSOR_ROLE_PARAMETER ? value.grad() : value});
  }
  return WriteState(found, paths[3]).status();
}

}  // namespace
}  // namespace regatta

int main(int argc, char** argv) {
  if (argc != 5) return regatta::kExitUsage;
  return regatta::ExitCode(regatta::Catching([&] { return regatta::Probe({argv + 1, 4}); }));
}
