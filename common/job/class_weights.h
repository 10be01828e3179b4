// A job's `class_weights`, and whether they and its figures suit its data.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "common/job/encoding.h"

namespace regatta {

// Sets the agreed `class_counts`, by the agreed order of the classes.
void JoinClassCounts(const Sites& sites, v1::DataSummary& agreed);

// One weight for each class. Empty if the job has none. Balanced weights are scikit-learn's, so
// their mean over the training samples is 1.
std::vector<double> ClassWeightsOf(const v1::JobSpec& job, const v1::DataSummary& data);

// FailedPrecondition, naming the setting, if `class_weights` or `evaluation` asks for what the
// agreed data cannot give.
absl::Status CheckFiguresFit(const v1::JobSpec& job, const v1::DataSummary& data);

// If there are two named classes, adds a note that says which is the positive one and which gets
// which weight. There is no note if the job has put them in order itself.
void NoteOrderOfClasses(const v1::JobSpec& job, v1::DataSummary& agreed);

}  // namespace regatta
