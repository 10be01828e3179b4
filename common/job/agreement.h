// How a job's workers come to its one description of the data, and are held to it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/encoding.h"

namespace regatta {

// The description that a job's first workers agree on. `init_preprocess` is as in SubmitJobRequest:
// if it is given, the job takes over the description in it. FailedPrecondition names a worker that
// disagrees, or says what the job must declare.
absl::StatusOr<v1::DataSummary> CombineData(const v1::JobSpec& job, const Sites& workers,
                                            std::string_view init_preprocess = "");

// FailedPrecondition, saying how, unless a worker's data fits what the job agreed on.
absl::Status CheckAgreement(const v1::JobSpec& job, const v1::DataSummary& agreed,
                            const v1::DataSummary& own);
// For a worker whose data fits: notes on what it leaves out, beyond what the agreed notes say.
std::vector<std::string> FurtherNotes(const v1::DataSummary& agreed, const v1::DataSummary& own);

// FailedPrecondition if two fingerprints of a shard's local data are both known, and differ.
// A private job's fingerprints are `disguised` by a secret in the site's ledger.
absl::Status CheckSameData(uint32_t earlier, uint32_t fingerprint, bool disguised = false);

}  // namespace regatta
