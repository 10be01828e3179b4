#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// Labelled samples in memory, as pixels or as floats: one of the two is empty.
struct Samples {
  // Of one sample; the first dimension is its channels.
  std::vector<uint32_t> shape;
  std::vector<uint8_t> pixels;
  std::vector<float> floats;
  std::vector<int32_t> labels;

  size_t size() const { return labels.size(); }
  size_t ValuesPerSample() const;
};

struct Dataset {
  Samples train;
  Samples test;
  uint32_t classes = 0;
};

// What a worker allows and offers a job's data source.
struct DataContext {
  Path data_dir;
  bool allow_any_path = false;
  Path cache_dir;
  std::string mirror;
  // The worker's slot, which is its shard for local data.
  uint32_t slot = 0;

  // `path` from the data folder. Unless any path is allowed, PermissionDenied if that leads outside
  // it, through symbolic links too.
  absl::StatusOr<Path> Resolve(const Path& path) const;
};

// The job's data on this worker, after `limit`. An error names the file; only Unavailable may pass
// by itself.
absl::StatusOr<Dataset> LoadDataset(const v1::JobSpec& spec, const DataContext& context);

// With its digest, which for local data must not leave the worker.
v1::DataSummary Summarize(const Dataset& data);

// Writes the chosen samples as a model's input, scaled and normalised, and their labels.
void Gather(const Samples& samples, std::span<const uint32_t> indices,
            const v1::Data::Normalize& normalize, float* inputs, int64_t* labels);

}  // namespace regatta
