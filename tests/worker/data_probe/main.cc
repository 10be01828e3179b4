// Prints a job's samples as its model would get them, for the tests to compare with other readers'.
// It needs no LibTorch, and so starts in milliseconds.
//
// data_probe JOB.json. It prints {"description": ..., "train": PART, "test": PART} for shard 0,
// where a PART has "inputs", "labels" and "targets".
#include <iostream>

#include "absl/strings/str_cat.h"
#include "common/base/command_line.h"
#include "common/base/status_macros.h"
#include "common/job/agreement.h"
#include "common/job/description.h"
#include "common/job/job_file.h"
#include "common/job/traits.h"
#include "common/results/preprocess_file.h"
#include "worker/native/data/holdout.h"
#include "worker/native/data/sources.h"

namespace regatta {
namespace {

absl::StatusOr<Json> Shown(const Samples& samples) {
  Json inputs = Json::array();
  for (uint32_t i = 0; i < samples.size(); ++i) {
    std::vector<float> values(samples.ValuesPerSample());
    std::vector<int64_t> ids(values.size());
    std::vector<int64_t> next(values.size());
    if (samples.text.tokens() > 0) {
      GatherText(samples, {&i, 1}, ids.data(), next.data());
      ids.push_back(next.back());
    } else if (samples.reader == nullptr) {
      Gather(samples, {&i, 1}, {}, values.data(), next.data());
    } else {
      RETURN_IF_ERROR(samples.reader->Read(samples.rows[i], std::nullopt, values));
    }
    inputs.push_back(samples.text.tokens() > 0 ? Json(ids) : Json(values));
  }
  return Json{{"inputs", inputs}, {"labels", samples.labels}, {"targets", samples.targets}};
}

absl::Status ProbeData(const Path& job_file) {
  ASSIGN_OR_RETURN(const v1::JobSpec job, LoadJobFile(job_file, {}));
  const Path folder = job_file.parent_path();
  std::vector<Dataset> shards;
  Sites sites;
  for (uint32_t slot = 0; slot < job.workers().count(); ++slot) {
    const DataContext context{
        .data_dir = folder, .cache_dir = folder / ".cache", .mirror = {}, .slot = slot};
    ASSIGN_OR_RETURN(shards.emplace_back(), LoadDataset(job, context));
    sites.emplace_back(absl::StrCat("w", slot), Summarize(shards.back()));
  }
  ASSIGN_OR_RETURN(const std::string earlier, PreprocessBeside(folder / job.model().init_from()));
  ASSIGN_OR_RETURN(const v1::DataSummary agreed, CombineData(job, sites, earlier));
  for (Dataset& data : shards) RETURN_IF_ERROR(Encode(agreed, data));
  SampleTests(job, shards[0].test);
  Json shown = {{"description", Json::parse(PrintDescription(job, agreed))}};
  ASSIGN_OR_RETURN(shown["train"], Shown(shards[0].train));
  ASSIGN_OR_RETURN(shown["test"], Shown(shards[0].test));
  std::cout << shown << '\n';
  return absl::OkStatus();
}

}  // namespace
}  // namespace regatta

int main(int argc, char** argv) {
  return argc == 2 ? regatta::ExitCode(regatta::ProbeData(argv[1])) : regatta::kExitUsage;
}
