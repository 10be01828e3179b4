// Which evaluation is a job's best, and when the job has gone on long enough without a better one.
#pragma once

#include <cstdint>
#include <string>

#include "regatta/v1/job.pb.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

// Whether `eval` is of trained weights, and beats `best`, which may be empty, in the figure that it
// is judged by.
bool IsBetter(const v1::EvalResult& eval, const v1::EvalResult& best);

// "lowest loss" or "highest f1".
std::string DescribeCriterion(const v1::EvalResult& eval);

// Why the job could never have a best round, though it needs one. Empty if it can.
std::string WhyUnjudged(const v1::JobSpec& job, const v1::EvalResult& eval,
                        const v1::EvalResult& best);

// The templates take a stored Progress or a MeshProgress.

// Counts the round's new evaluation towards `evaluation.patience`. Gives whether it is the best.
template <typename Progress>
bool JudgeEvaluation(Progress& progress) {
  const bool better = IsBetter(progress.eval(), progress.best_eval());
  const bool counts = !better && progress.round() > 0;
  progress.set_evaluations_without_gain(counts ? progress.evaluations_without_gain() + 1 : 0);
  return better;
}

template <typename Progress>
bool IsOutOfPatience(const v1::JobSpec& job, const Progress& progress) {
  return job.evaluation().has_patience() &&
         progress.evaluations_without_gain() >= job.evaluation().patience();
}

// Whether the job ends with this round, whatever its length.
template <typename Progress>
bool EndsHere(const v1::JobSpec& job, const Progress& progress) {
  return progress.stopped() || IsOutOfPatience(job, progress);
}

// "3 evaluations in a row did not beat the highest f1, of round 4".
std::string DescribeEarlyStop(const v1::JobStatus& status);

}  // namespace regatta
