#include "worker/native/data/loader.h"

#include <algorithm>

#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "worker/native/data/subset.h"

namespace regatta {
namespace {

// The batch in use, the next one, and the one after that.
constexpr size_t kKeptBatches = 3;

absl::StatusOr<Samples> ReadBatch(Samples batch, std::optional<uint64_t> seed, size_t threads) {
  const size_t size = batch.ValuesPerSample();
  batch.floats.resize(batch.size() * size);
  const auto read_every = [&](size_t first, size_t stride) -> absl::Status {
    for (size_t i = first; i < batch.size(); i += stride) {
      const auto own =
          seed ? std::optional(Random(*seed, Stream::kAugmentation, {i}).Next()) : seed;
      RETURN_IF_ERROR(
          batch.reader->Read(batch.rows[i], own, std::span(batch.floats).subspan(i * size, size)));
    }
    return absl::OkStatus();
  };
  threads = std::max<size_t>(1, std::min(threads, batch.size()));
  std::vector<std::future<absl::Status>> others;
  for (size_t first = 1; first < threads; ++first)
    others.push_back(std::async(std::launch::async, read_every, first, threads));
  absl::Status status = read_every(0, threads);
  for (std::future<absl::Status>& other : others) status.Update(other.get());
  RETURN_IF_ERROR(status);
  batch.reader = nullptr;
  return batch;
}

}  // namespace

const Loader::Entry& Loader::Request(const Samples& samples, std::span<const uint32_t> indices,
                                     std::optional<uint64_t> seed) {
  Samples wanted = Subset(samples, indices);
  for (const Entry& entry : entries_) {
    if (entry.seed == seed && entry.wanted.reader == wanted.reader &&
        entry.wanted.rows == wanted.rows)
      return entry;
  }
  if (entries_.size() == kKeptBatches) entries_.pop_front();
  auto loaded = std::async(threads_ == 0 ? std::launch::deferred : std::launch::async, ReadBatch,
                           wanted, seed, threads_);
  return entries_.emplace_back(std::move(wanted), seed, std::move(loaded));
}

void Loader::Prefetch(const Samples& samples, std::span<const uint32_t> indices,
                      std::optional<uint64_t> seed) {
  if (threads_ > 0 && !indices.empty()) Request(samples, indices, seed);
}

const absl::StatusOr<Samples>& Loader::Load(const Samples& samples,
                                            std::span<const uint32_t> indices,
                                            std::optional<uint64_t> seed) {
  return Request(samples, indices, seed).loaded.get();
}

}  // namespace regatta
