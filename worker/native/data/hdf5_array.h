// The only code that uses the HDF5 library.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"

namespace regatta {

// The names of what a file holds. InvalidArgument if it is not HDF5.
absl::StatusOr<std::vector<std::string>> ListHdf5(const Path& path);

// An array of numbers with one entry for each sample. Thread-safe.
class Hdf5Array {
 public:
  // If `confined`, the array may not lead to other files, which could be anywhere. NotFound if
  // there is no such array.
  static absl::StatusOr<std::shared_ptr<Hdf5Array>> Open(const Path& path, const std::string& name,
                                                         bool confined);

  Hdf5Array(int64_t handle, std::string name) : handle_(handle), name_(std::move(name)) {}
  Hdf5Array(const Hdf5Array&) = delete;
  Hdf5Array& operator=(const Hdf5Array&) = delete;
  ~Hdf5Array();

  // The file's path and the array's name, for messages.
  const std::string& name() const { return name_; }
  size_t size() const { return extents_[0]; }
  // The shape of one entry, and the number of values in it.
  std::vector<uint32_t> shape() const { return {extents_.begin() + 1, extents_.end()}; }
  size_t values() const { return values_; }
  // Takes the same values as DataSummary's `input_type`.
  const std::string& type() const { return type_; }

  // Reads whole entries from `first` on. `T` is float or double.
  template <typename T>
  absl::Status Read(size_t first, std::span<T> out) const;

 private:
  absl::Status Inspect();

  int64_t handle_;
  std::string name_;
  std::vector<uint64_t> extents_;
  size_t values_ = 0;
  std::string type_;
};

}  // namespace regatta
