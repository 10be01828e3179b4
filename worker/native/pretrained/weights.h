#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "common/tensor/tensor_file.h"
#include "regatta/v1/model.pb.h"
#include "worker/native/data/dataset.h"

namespace regatta {

// The folder of a checkpoint, which is fetched if it is on a hub.
absl::StatusOr<Path> LocatePretrained(const v1::Pretrained& source, const DataContext& context);

// Its model.safetensors, or the shards that its index names.
absl::StatusOr<std::vector<TensorReader>> OpenWeightFiles(const Path& folder);

// Reads those files through. It gives what PretrainedWeights::digest does.
absl::StatusOr<uint32_t> DigestOfWeights(std::vector<TensorReader>& files);

// A checkpoint saved from the bare model lacks the first part of each name, such as "transformer.".
inline std::string BareName(const std::string& name) { return name.substr(name.find('.') + 1); }

// A checkpoint's floating tensors as float32, mapped read-only, so that all the trainers of a host
// share one copy. A file with other types, or with unaligned data, is converted into the cache
// once.
class PretrainedWeights {
 public:
  struct Tensor {
    std::vector<uint64_t> shape;
    std::shared_ptr<const float> values;
  };

  static absl::StatusOr<PretrainedWeights> Map(const Path& folder, const DataContext& context);

  // Null if there is none.
  const Tensor* Find(const std::string& name) const;
  // The names in its files that Find takes for none of `used`, but for the masks and frequencies
  // that some checkpoints store, and that follow from the config.
  std::vector<std::string> Unused(const std::vector<std::string>& used) const;
  // A checkpoint may store a head of its own though `model`, from its config, ties that to the
  // embedding. As in transformers, a Llama is then untied. GPT-2 cannot be: InvalidArgument.
  absl::Status KeepOwnHead(v1::Model& model) const;

  const Path& folder() const { return folder_; }
  // Of the values as they were given.
  uint32_t digest() const { return digest_; }

 private:
  absl::Status Add(const TensorReader& file);

  Path folder_;
  std::map<std::string, Tensor> tensors_;
  // Of the tensors of any type.
  std::set<std::string> names_;
  uint32_t digest_ = 0;
};

}  // namespace regatta
