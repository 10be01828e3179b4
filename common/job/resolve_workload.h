// The part of ResolveJob for what is trained, and on what. Each section is a part of `job`.
#pragma once

#include "common/job/section.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

void ResolveModel(const Section& model, const v1::JobSpec& job);
// After the model.
void ResolveData(const Section& data, const v1::JobSpec& job);

}  // namespace regatta
