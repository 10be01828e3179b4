#include "worker/native/trainer/describe.h"

#include <iostream>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/command_line.h"
#include "common/base/status_macros.h"
#include "common/job/agreement.h"
#include "common/job/description.h"
#include "common/job/traits.h"
#include "worker/native/training/runtime.h"
#include "worker/native/training/workload.h"

namespace regatta {
namespace {

// Images are decoded only as they are needed, so a damaged one or one of another size shows late.
absl::Status TryImages(const Samples& samples) {
  constexpr size_t kMostTried = 1000;
  std::vector<float> values(samples.ValuesPerSample());
  for (size_t i = 0; i < samples.size(); i += samples.size() / kMostTried + 1)
    RETURN_IF_ERROR(samples.reader->Read(samples.rows[i], std::nullopt, values));
  return absl::OkStatus();
}

absl::Status PrintDescriptionOf(const internal::DescribeOrder& order) {
  const v1::JobSpec& job = order.job();
  // Without a placeholder in the path, token files or synthetic data, the folder holds the data of
  // only one site.
  const bool several = IsLocal(job) && (absl::StrContains(TrainingPathOf(job), kShardPlaceholder) ||
                                        job.data().has_tokens() || job.data().has_synthetic());
  Sites sites;
  absl::Status absent;
  for (uint32_t shard = 0; shard < (several ? job.workers().count() : 1); ++shard) {
    const absl::StatusOr<Workload> workload = LoadWorkload(job, order.config(), shard, [] {});
    if (absl::IsNotFound(workload.status())) {
      absent.Update(workload.status());
      continue;
    }
    RETURN_IF_ERROR(workload.status());
    if (job.data().has_image_folder()) {
      RETURN_IF_ERROR(TryImages(workload->data.train));
      RETURN_IF_ERROR(TryImages(workload->data.test));
    }
    sites.emplace_back(absl::StrCat("shard-", shard), workload->PublicSummary());
  }
  if (sites.empty()) return absent;
  ASSIGN_OR_RETURN(v1::DataSummary data, CombineData(job, sites, order.init_preprocess()));
  if (IsLocal(job) && sites.size() < job.workers().count())
    data.add_notes(absl::StrCat("this is the data of only ", sites.size(), " of the job's ",
                                job.workers().count(), " sites"));
  std::cout << (order.json() ? PrintDescription(job, data) : ExplainDescription(job, data));
  return absl::OkStatus();
}

}  // namespace

int RunDescription(const char* descriptor) {
  internal::DescribeOrder order;
  if (int fd = -1; !absl::SimpleAtoi(descriptor, &fd) || !order.ParseFromFileDescriptor(fd))
    return ExitCode(absl::InvalidArgumentError("only `worker describe` starts this program so."));
  PrepareRuntime(static_cast<int>(order.config().threads()));
  const absl::Status status = Catching([&] { return PrintDescriptionOf(order); });
  // Data that does not suit a job is a mistake in the job, as a wrong field is.
  const bool mistake = absl::IsFailedPrecondition(status) || absl::IsNotFound(status);
  return ExitCode(mistake ? absl::InvalidArgumentError(status.message()) : status);
}

}  // namespace regatta
