#include "engine/mesh/tensor_source.h"

#include <algorithm>

#include "common/base/status_macros.h"

namespace regatta {

HostBytes HostBytes::Allocate(size_t size) {
  void* memory = ::operator new(size);
  return {{static_cast<char*>(memory), size},
          std::shared_ptr<void>(memory, [](void* start) { ::operator delete(start); })};
}

HostBytes HostBytes::Zeros(size_t size) {
  HostBytes zeros = Allocate(size);
  std::ranges::fill(zeros.bytes, 0);
  return zeros;
}

HostBytes HostBytes::CopyOf(std::string_view text) {
  HostBytes copy = Allocate(text.size());
  std::ranges::copy(text, copy.bytes.begin());
  return copy;
}

TensorSource InMemory(Layout layout, std::vector<HostBytes> values) {
  return {std::move(layout), [values = std::move(values)](size_t i) { return values[i]; }};
}

TensorSource FromFile(TensorReader file) {
  const auto reader = std::make_shared<TensorReader>(std::move(file));
  return {reader->layout(), [reader](size_t i) -> absl::StatusOr<HostBytes> {
            HostBytes value = HostBytes::Allocate(reader->layout()[i].Bytes());
            reader->Rewind(i);
            RETURN_IF_ERROR(reader->Read(i, value.bytes).status());
            return value;
          }};
}

absl::StatusOr<TensorSource> FromSpool(const Path& path) {
  const ScratchPath spooled(path);
  ASSIGN_OR_RETURN(TensorReader file, TensorReader::OpenStored(path));
  return FromFile(std::move(file));
}

absl::StatusOr<TensorSource> ReadAll(const TensorSource& source) {
  std::vector<HostBytes> values(source.layout.size());
  for (size_t i = 0; i < values.size(); ++i) {
    ASSIGN_OR_RETURN(values[i], source.read(i));
  }
  return InMemory(source.layout, std::move(values));
}

absl::StatusOr<TensorSource> ReceiveAll(const Layout& layout, const NextChunk& next) {
  std::vector<HostBytes> values;
  for (const TensorInfo& tensor : layout) values.push_back(HostBytes::Allocate(tensor.Bytes()));
  RETURN_IF_ERROR(ReceiveTensors(layout, next, [&](const v1::TensorChunk& chunk) {
    std::ranges::copy(chunk.data(), values[chunk.tensor()].bytes.subspan(chunk.offset()).begin());
    return absl::OkStatus();
  }));
  return InMemory(layout, std::move(values));
}

TensorSource Concatenated(TensorSource first, TensorSource second) {
  Layout layout = first.layout;
  layout.insert(layout.end(), second.layout.begin(), second.layout.end());
  return {std::move(layout), [count = first.layout.size(), front = std::move(first.read),
                              back = std::move(second.read)](size_t i) {
            return i < count ? front(i) : back(i - count);
          }};
}

TensorSource WithRoles(TensorSource source, std::initializer_list<v1::TensorRole> roles) {
  Layout layout;
  std::vector<size_t> places;
  for (size_t i = 0; i < source.layout.size(); ++i) {
    if (std::ranges::count(roles, source.layout[i].role) == 0) continue;
    layout.push_back(source.layout[i]);
    places.push_back(i);
  }
  return {std::move(layout), [places = std::move(places), read = std::move(source.read)](size_t i) {
            return read(places[i]);
          }};
}

ChunkSource ChunksOf(TensorSource source) {
  return
      [read = std::move(source.read), current = HostBytes()](
          size_t tensor, uint64_t offset, std::span<char> out) mutable -> absl::StatusOr<uint32_t> {
        if (offset == 0) {
          current = {};
          ASSIGN_OR_RETURN(current, read(tensor));
        }
        current.view().copy(out.data(), out.size(), offset);
        return Crc32({out.data(), out.size()});
      };
}

}  // namespace regatta
