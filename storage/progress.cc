#include "storage/progress.h"

#include <numeric>

namespace regatta {
namespace {

// Both messages have these fields.
template <typename From, typename To>
void CopyFigures(const From& from, To& to) {
  *to.mutable_version() = from.version();
  *to.mutable_position() = from.position();
  to.set_round(from.round());
  to.set_samples(from.samples());
  to.set_bytes_sent(from.bytes_sent());
  to.set_train_seconds(from.train_seconds());
  to.set_train_loss(from.train_loss());
  if (from.has_eval()) *to.mutable_eval() = from.eval();
  if (from.has_best_eval()) *to.mutable_best_eval() = from.best_eval();
  to.set_evaluation_due(from.evaluation_due());
  *to.mutable_omissions() = from.omissions();
  *to.mutable_workers() = from.workers();
  *to.mutable_train_metrics() = from.train_metrics();
  to.set_stopped(from.stopped());
  to.set_short_steps(from.short_steps());
  to.set_evaluations_without_gain(from.evaluations_without_gain());
  *to.mutable_commit_time() = from.commit_time();
}

}  // namespace

v1::MeshProgress ToMeshProgress(const Progress& progress) {
  v1::MeshProgress mesh;
  CopyFigures(progress, mesh);
  return mesh;
}

Progress WithMeshProgress(Progress stored, const v1::MeshProgress& report) {
  CopyFigures(report, stored);
  stored.set_omitted_shards(
      std::accumulate(report.omissions().begin(), report.omissions().end(), uint64_t{0}));
  return stored;
}

}  // namespace regatta
