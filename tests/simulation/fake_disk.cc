#include "tests/simulation/fake_disk.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/job/deal.h"
#include "common/job/plan.h"

namespace regatta::simulation {
namespace {

using StoredJob = FakeDisk::StoredJob;

// Over the job's whole history, every position before the cursor is in one line or is owed.
void CheckStream(const StoredJob& job, const Commit& commit) {
  std::map<uint64_t, uint64_t> ranges;
  const auto add = [&](const RangeList& list) {
    for (const v1::SampleRange& range : list) {
      Require(ranges.emplace(range.begin(), range.end()).second, "no sample counts twice");
    }
  };
  const auto add_lines = [&](const auto& stored) {
    for (size_t i = 0; i <= stored.earlier.size(); ++i) {
      const v1::RoundMetrics& line = i < stored.earlier.size() ? stored.earlier[i] : stored.metrics;
      add(line.ranges());
      for (const v1::UpdateMetrics& update : line.updates()) add(update.ranges());
    }
  };
  for (const FakeDisk::Round& round : job.rounds) add_lines(round);
  add_lines(commit);
  const v1::DataPosition& position = commit.progress.position();
  add(position.owed());
  uint64_t reached = 0;
  for (const auto& [begin, end] : ranges) {
    Require(std::exchange(reached, end) == begin, "the ledger has no gap or overlap");
  }
  Require(reached == position.cursor(), "the data position commits with the ledger");
  for (const v1::SampleRange& range : position.owed()) reached -= SizeOf(range);
  Require(reached == commit.progress.samples(), "the samples counted are the ledger's");
  if (IsBalanced(commit.spec) && Plan(commit.spec).exchange == Exchange::kWeights) {
    Require(commit.metrics.samples() == kSamples, "a balanced round trains every sample");
  }
}

uint32_t CheckMesh(const StoredJob& job, const Commit& commit) {
  const Progress& base = job.rounds.back().progress;
  const Progress& next = commit.progress;
  Require(base.digest() == commit.base.value().digest() && next.round() > base.round() &&
              OrderOf(next.version()) > OrderOf(base.version()),
          "a checkpoint follows the latest stored one");
  uint32_t model = kFirstModel + next.samples();
  if (!IsLocal(commit.spec)) {
    CheckStream(job, commit);
    model = kFirstModel + MarkOf(MakeRange(0, next.position().cursor()));
    for (const v1::SampleRange& range : next.position().owed()) model -= MarkOf(range);
    Require(next.eval().samples() == kTestSamples || !next.has_eval(),
            "pooled test data is evaluated whole, once");
  }
  Require(*commit.updates[0].upload == absl::StrCat(model),
          "a mesh's model was trained once on each sample of its ledger, and on no other");
  return model;
}

void CheckShards(const StoredJob& job, const Commit& commit) {
  const v1::Workers& workers = commit.spec.workers();
  const Plan plan(commit.spec);
  std::set<uint32_t> shards(commit.metrics.omitted_shards().begin(),
                            commit.metrics.omitted_shards().end());
  for (const v1::UpdateMetrics& update : commit.metrics.updates()) {
    Require(shards.insert(update.shard()).second, "no shard counts twice");
    for (const FakeDisk::Round& round : job.rounds) {
      for (const v1::UpdateMetrics& earlier : round.metrics.updates()) {
        Require(!plan.has_owners ||
                    (earlier.shard() == update.shard()) == (earlier.worker() == update.worker()),
                "a local shard never moves");
      }
    }
  }
  Require(shards.size() == workers.count(), "every shard is in the round, or reported as omitted");
  Require(commit.updates.size() >= workers.min(), "a round has at least `min` updates");
}

// A fake client names its private state after its update, and gives shard j the loss j.
void CheckClient(const Commit& commit, uint32_t shard, uint32_t update) {
  Require(*commit.progress.clients(static_cast<int>(shard)).names().rbegin() == update,
          "a private state commits with its update");
  if (commit.updates.size() < 2) return;
  const std::vector<double>& scores = commit.scores.at(shard);
  const bool scored = std::ranges::all_of(
      commit.updates, [&](const Update& other) { return -scores[other.shard] == other.shard; });
  Require(scored || commit.spec.workers().min() < commit.spec.workers().count() ||
              commit.spec.timeouts().round().seconds() == 0,
          "unless it may be omitted, every client scores every update");
}

uint32_t Merge(const StoredJob& job, const Commit& commit) {
  if (!commit.base) {
    Require(job.rounds.empty(), "a job is initialised only when it has no round");
    return kFirstModel;
  }
  Require(!job.rounds.empty(), "a round has a stored base");
  const Plan plan(commit.spec);
  if (plan.mesh) return CheckMesh(job, commit);
  const Progress& base = job.rounds.back().progress;
  Require(base.digest() == commit.base->digest() && commit.progress.round() == base.round() + 1,
          "a round follows the latest stored one");
  Require(!base.evaluation_due(), "no evaluation is skipped");
  Require(commit.progress.samples() == base.samples() + commit.metrics.samples(),
          "counters commit with the weights");
  if (plan.one_stream) {
    CheckStream(job, commit);
  } else {
    CheckShards(job, commit);
  }
  uint32_t model = 0;
  for (int i = 0; const Update& update : commit.updates) {
    const uint32_t shard = commit.metrics.updates(i++).shard();
    const uint32_t expected = Trained(base.digest(), commit.progress.round(), shard);
    Require(*update.upload == absl::StrCat(expected),
            "an update was trained from the current model");
    if (plan.personalized()) CheckClient(commit, shard, expected);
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

uint32_t MarkOf(const v1::SampleRange& range) {
  uint32_t sum = 0;
  for (uint64_t position = range.begin(); position < range.end(); ++position) {
    sum += Random(position).Next();
  }
  return sum;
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
    Round round{commit->progress, commit->metrics, commit->earlier};
    round.progress.set_digest(Merge(job, *commit));
    job.rounds.push_back(std::move(round));
  }
  if (const auto* save = std::get_if<SaveEvaluation>(&op.action)) {
    Progress& latest = job.rounds.back().progress;
    Require(save->progress.digest() == latest.digest(), "an evaluation is of the latest round");
    Require(Plan(job.record.spec()).has_owners ||
                save->progress.eval().samples() == latest.data().test_samples(),
            "pooled test data is evaluated whole, once");
    latest = save->progress;
  }
  if (const auto* save = std::get_if<SaveOutputs>(&op.action)) {
    Progress& latest = job.rounds.back().progress;
    Require(save->progress.digest() == latest.digest(), "a script's outputs are of the last round");
    latest = save->progress;
  }
  return Latest(job);
}

}  // namespace regatta::simulation
