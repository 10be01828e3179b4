#include "coordinator/cli/run_job.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/job/plan.h"
#include "common/job/resolve.h"
#include "common/results/given_weights.h"

namespace regatta {
namespace {

// The name under which a caller's worker offers the script.
constexpr const char* kCallerScript = "caller";

absl::Status AdjustForCaller(v1::JobSpec& job, v1::JobSpec& as_given) {
  if (!job.model().has_script()) {
    return absl::InvalidArgumentError(
        "model: a script needs a job with model.script. Train any other model with `regatta run`.");
  }
  as_given = job;
  RETURN_IF_ERROR(ResolveJob(as_given));
  if (Plan(as_given).mesh) {
    return absl::InvalidArgumentError(
        absl::StrCat("--caller: strategy.", KindOf(as_given.strategy()),
                     " trains in a mesh here, and the flag is only for jobs on the hub. Start the "
                     "script with `regatta run`, or under a launcher such as torchrun."));
  }
  const uint32_t count = as_given.workers().count();
  if (count > 1 && (IsLocal(job) || IsBalanced(job))) {
    return absl::InvalidArgumentError(
        "data.partition: this job needs a process for each of its workers, and `python` is only "
        "one. Start it with `regatta run`, or let REGATTA_JOB name a job with a workers.count of "
        "1.");
  }
  v1::Model::Script& script = *job.mutable_model()->mutable_script();
  script.set_name(kCallerScript);
  script.clear_files();
  // The rest of the `workers` section chooses among workers, and here there is one.
  job.clear_workers();
  job.mutable_workers()->set_count(count);
  if (count > 1) job.mutable_workers()->set_processes(1);
  return absl::OkStatus();
}

absl::Status ChooseProcesses(const RunOptions& options, uint32_t cores, v1::JobSpec& job) {
  if (job.model().script().has_name()) {
    return absl::InvalidArgumentError(
        R"(model.script.name: run starts its own workers, which have no script of that name. Give the script's "path" instead, as with --set model.script.path=train.py.)");
  }
  v1::Workers& workers = *job.mutable_workers();
  if (options.processes) workers.set_processes(*options.processes);
  const Plan plan(job);
  const bool pooled = plan.exchange == Exchange::kWeights && !plan.has_owners && !plan.one_stream;
  const bool names_slots = !workers.ids().empty() || workers.devices_size() > 1;
  const uint32_t enough = std::max(cores, workers.min());
  if (IsScript(job) && pooled && !names_slots && !workers.has_processes() &&
      workers.count() > enough)
    workers.set_processes(enough);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<LocalJob> LoadLocalJob(const RunOptions& options, uint32_t cores) {
  LocalJob local;
  bool gives_min = false;
  const auto adjust = [&](v1::JobSpec& job) {
    gives_min = job.workers().has_min();
    return options.caller ? AdjustForCaller(job, local.as_given.emplace())
                          : ChooseProcesses(options, cores, job);
  };
  ASSIGN_OR_RETURN(local.submission, LoadSubmission(options.job_file, options.overrides, adjust));
  v1::JobSpec& spec = local.submission.spec;
  if (spec.model().has_external()) {
    return absl::InvalidArgumentError(
        "an external model needs your own workers. Start them beside `coordinator serve`, and use "
        "`coordinator submit`.");
  }
  if (StartsFromJob(spec)) return FindGivenWeights(spec, {}).status();
  local.identity = spec;
  local.identity.mutable_workers()->clear_processes();
  if (IsScript(spec) && !gives_min) {
    // A worker that is killed is back in a moment, and its absence should not change how the
    // samples are shared out.
    spec.mutable_workers()->set_min(SeatsOf(spec));
    local.identity.mutable_workers()->clear_min();
  }
  return local;
}

}  // namespace regatta
