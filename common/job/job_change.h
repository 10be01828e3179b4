// Changing a job that has been submitted, and telling jobs apart by their settings.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/plan.h"

namespace regatta {

// One setting that differs between two jobs.
struct SettingChange {
  // Such as "optimizer.adam.lr".
  std::string path;
  // As JSON. "null" stands for a setting that is absent.
  std::string before;
  std::string after;

  // "optimizer.adam.lr from 0.001 to 0.01".
  std::string Describe() const;
  // Whether training does not depend on this setting, so that it can change while the job runs.
  bool OfQueue() const { return path == "name" || path == "priority" || path == "time_limit"; }
};

// The resolved `job` after the `settings`, each "path.to.field=value". A default that follows from
// a changed setting changes with it. Errors are as for ParseJob.
absl::StatusOr<v1::JobSpec> ApplySettings(const v1::JobSpec& job,
                                          const std::vector<std::string>& settings);

std::vector<SettingChange> ChangesBetween(const v1::JobSpec& before, const v1::JobSpec& after);

// InvalidArgument names a change that could not take effect. Once the job has `begun`, that
// includes any change which its stored weights and optimisers could not follow.
absl::Status CheckChanges(const Plan& before, const v1::JobSpec& after, bool begun);

// For each job: the settings, by path, that are not the same in all the jobs. The fields of a
// choice, such as `adam`, are compared only among the jobs that have made that choice.
std::vector<std::map<std::string, std::string>> DifferingSettings(
    const std::vector<std::shared_ptr<const v1::JobSpec>>& jobs);

}  // namespace regatta
