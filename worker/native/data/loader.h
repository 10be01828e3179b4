#pragma once

#include <deque>
#include <future>

#include "worker/native/data/dataset.h"

namespace regatta {

// Brings batches of samples that have a `reader` into memory, and keeps the last few. A batch's
// values depend on neither the threads nor whether it was prefetched. Not thread-safe.
class Loader {
 public:
  // With no threads, a batch is read when it is asked for.
  explicit Loader(uint32_t threads) : threads_(threads) {}

  // `seed` is as for SampleReader::Read.
  void Prefetch(const Samples& samples, std::span<const uint32_t> indices,
                std::optional<uint64_t> seed);
  // The result is valid until the next call.
  const absl::StatusOr<Samples>& Load(const Samples& samples, std::span<const uint32_t> indices,
                                      std::optional<uint64_t> seed);

 private:
  struct Entry {
    Samples wanted;
    std::optional<uint64_t> seed;
    std::shared_future<absl::StatusOr<Samples>> loaded;
  };

  const Entry& Request(const Samples& samples, std::span<const uint32_t> indices,
                       std::optional<uint64_t> seed);

  uint32_t threads_;
  std::deque<Entry> entries_;
};

}  // namespace regatta
