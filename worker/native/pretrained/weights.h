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

// Opens the folder's model.safetensors, or the shards that its index names.
absl::StatusOr<std::vector<TensorReader>> OpenWeightFiles(const Path& folder);

// Reads the files through, and returns the same digest as PretrainedWeights::digest.
absl::StatusOr<uint32_t> DigestOfWeights(std::vector<TensorReader>& files);

// A checkpoint saved from the bare model lacks the first part of each name, such as "transformer.".
inline std::string BareName(const std::string& name) { return name.substr(name.find('.') + 1); }

// A checkpoint's floating tensors as float32, mapped read-only, so that all the trainers on a
// machine share one copy. A file with other types, or with unaligned data, is converted into the
// cache once.
class PretrainedWeights {
 public:
  struct Tensor {
    std::vector<uint64_t> shape;
    std::shared_ptr<const float> values;
  };

  static absl::StatusOr<PretrainedWeights> Map(const Path& folder, const DataContext& context);

  // Null if there is none.
  const Tensor* Find(const std::string& name) const;
  // The names in the files that match none of `used`. It leaves out the masks and frequencies that
  // some checkpoints store, since they follow from the config.
  std::vector<std::string> Unused(const std::vector<std::string>& used) const;
  // A checkpoint may store a head of its own, although its config in `model` ties the head to the
  // embedding. As in transformers, a Llama is then untied. GPT-2 cannot be, which is
  // InvalidArgument.
  absl::Status KeepOwnHead(v1::Model& model) const;

  const Path& folder() const { return folder_; }
  // The digest of the values as they were given, before any conversion.
  uint32_t digest() const { return digest_; }

 private:
  absl::Status Add(const TensorReader& file);

  Path folder_;
  std::map<std::string, Tensor> tensors_;
  // The names of all the tensors, floating or not.
  std::set<std::string> names_;
  uint32_t digest_ = 0;
};

}  // namespace regatta
