#include "tests/simulation/fake_disk.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/job/traits.h"

namespace regatta::simulation {
namespace {

using StoredJob = FakeDisk::StoredJob;

void CheckBalanced(const Commit& commit) {
  std::map<uint64_t, uint64_t> ranges;
  for (const v1::UpdateMetrics& update : commit.metrics.updates()) {
    for (const v1::SampleRange& range : update.ranges()) {
      Require(ranges.emplace(range.begin(), range.end()).second, "no sample counts twice");
    }
  }
  uint64_t position = (commit.progress.round() - 1) * kSamples;
  for (const auto& [begin, end] : ranges) {
    Require(std::exchange(position, end) == begin, "a round's ranges have no gap or overlap");
  }
  Require(position == commit.progress.round() * kSamples && commit.metrics.samples() == kSamples,
          "a balanced round trains every sample");
}

void CheckShards(const StoredJob& job, const Commit& commit) {
  const v1::Workers& workers = commit.spec.workers();
  std::set<uint32_t> shards(commit.metrics.omitted_shards().begin(),
                            commit.metrics.omitted_shards().end());
  for (const v1::UpdateMetrics& update : commit.metrics.updates()) {
    Require(shards.insert(update.shard()).second, "no shard counts twice");
    for (const FakeDisk::Round& round : job.rounds) {
      for (const v1::UpdateMetrics& earlier : round.metrics.updates()) {
        Require(!IsLocal(commit.spec) ||
                    (earlier.shard() == update.shard()) == (earlier.worker() == update.worker()),
                "a local shard never moves");
      }
    }
  }
  Require(shards.size() == workers.count(), "every shard is in the round, or reported as omitted");
  Require(commit.updates.size() >= workers.min(), "a round has at least `min` updates");
}

uint32_t Merge(const StoredJob& job, const Commit& commit) {
  if (!commit.base) {
    Require(job.rounds.empty(), "a job is initialised only when it has no round");
    return kFirstModel;
  }
  Require(!job.rounds.empty(), "a round has a stored base");
  const Progress& base = job.rounds.back().progress;
  Require(base.digest() == commit.base->digest() && commit.progress.round() == base.round() + 1,
          "a round follows the latest stored one");
  Require(!base.evaluation_due(), "no evaluation is skipped");
  Require(commit.progress.samples() == base.samples() + commit.metrics.samples(),
          "counters commit with the weights");
  if (IsBalanced(commit.spec)) {
    CheckBalanced(commit);
  } else {
    CheckShards(job, commit);
  }
  uint32_t model = 0;
  for (int i = 0; const Update& update : commit.updates) {
    const uint32_t shard = commit.metrics.updates(i++).shard();
    const uint32_t expected = Trained(base.digest(), commit.progress.round(), shard);
    Require(*update.upload == absl::StrCat(expected),
            "an update was trained from the current model");
    model = Merged(model, expected);
  }
  return model;
}

DiskResult Latest(const StoredJob& job) {
  return job.rounds.empty() ? std::nullopt : std::optional(job.rounds.back().progress);
}

}  // namespace

uint32_t Trained(uint32_t model, uint64_t round, uint32_t shard) {
  return Random(model, Stream::kShuffle, {round, shard}).Next();
}

uint32_t Merged(uint32_t so_far, uint32_t update) {
  return Random(so_far, Stream::kShuffle, {update}).Next();
}

DiskResult FakeDisk::Execute(const DiskOp& op) {
  if (full) return absl::ResourceExhaustedError("no space left");
  StoredJob& job = jobs.at(op.job_id);
  const auto store = [&](const JobRecord& record) {
    Require(record.generation() >= job.record.generation(), "a stored generation never falls");
    job.record = record;
  };
  if (const auto* save = std::get_if<SaveJob>(&op.action)) store(save->record);
  if (const auto* restore = std::get_if<Restore>(&op.action)) {
    store(restore->record);
    while (!job.rounds.empty() && job.rounds.back().damaged) job.rounds.pop_back();
  }
  if (const auto* commit = std::get_if<Commit>(&op.action)) {
    Require(op.generation == job.record.generation(), "only the stored generation commits");
    Round round{commit->progress, commit->metrics};
    round.progress.set_digest(Merge(job, *commit));
    job.rounds.push_back(std::move(round));
  }
  if (const auto* save = std::get_if<SaveEvaluation>(&op.action)) {
    Progress& latest = job.rounds.back().progress;
    Require(save->progress.digest() == latest.digest(), "an evaluation is of the latest round");
    Require(IsLocal(job.record.spec()) ||
                save->progress.eval().samples() == latest.data().test_samples(),
            "pooled test data is evaluated whole, once");
    latest = save->progress;
  }
  return Latest(job);
}

}  // namespace regatta::simulation
