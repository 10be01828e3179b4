#include "engine/mesh/compressed_sum.h"

#include <algorithm>

#include "common/base/status_macros.h"

namespace regatta {
namespace {

// Packets of one size, each with the scales and then the codes of up to `part` values.
class Packets {
 public:
  Packets(Codec codec, size_t part, int count)
      : codec_(codec),
        scales_(ScaleCount(codec, part)),
        codes_(CodeBytes(codec, part)),
        bytes_(HostBytes::Zeros(count * PacketBytes())) {}

  const HostBytes& bytes() const { return bytes_; }
  void Put(int packet, std::span<float> values) const {
    Encode(codec_, values, Codes(packet), Scales(packet));
  }
  void AddTo(int packet, std::span<float> sums) const {
    AddDecoded(codec_, {Codes(packet).data(), codes_}, Scales(packet), sums);
  }

 private:
  size_t PacketBytes() const { return scales_ * sizeof(float) + codes_; }
  char* Start(int packet) const { return bytes_.bytes.data() + packet * PacketBytes(); }
  std::span<float> Scales(int packet) const {
    return {reinterpret_cast<float*>(Start(packet)), scales_};
  }
  std::span<char> Codes(int packet) const {
    return {Start(packet) + scales_ * sizeof(float), codes_};
  }

  Codec codec_;
  size_t scales_;
  size_t codes_;
  HostBytes bytes_;
};

}  // namespace

absl::StatusOr<HostBytes> CompressedSum(Codec codec, const HostBytes& values, HostGroup& group) {
  const int ranks = group.size();
  const auto size = values.As<float>().size();
  const size_t part = (size + ranks * kCodecBlock - 1) / (ranks * kCodecBlock) * kCodecBlock;
  // The last parts may be short, or empty.
  const auto part_of = [&](const HostBytes& whole, int rank) {
    const size_t begin = std::min(rank * part, size);
    return whole.As<float>().subspan(begin, std::min(part, size - begin));
  };

  const Packets sent(codec, part, ranks);
  const Packets received(codec, part, ranks);
  for (int rank = 0; rank < ranks; ++rank) sent.Put(rank, part_of(values, rank));
  RETURN_IF_ERROR(group.AllToAll(received.bytes(), sent.bytes()));

  const std::span<float> own_errors = part_of(values, group.rank());
  std::vector<float> own_sum(own_errors.size());
  for (int rank = 0; rank < ranks; ++rank) received.AddTo(rank, own_sum);
  received.Put(group.rank(), own_sum);
  std::ranges::transform(own_errors, own_sum, own_errors.begin(), std::plus());
  RETURN_IF_ERROR(group.AllGather(received.bytes()));

  HostBytes sum = HostBytes::Zeros(values.bytes.size());
  for (int rank = 0; rank < ranks; ++rank) received.AddTo(rank, part_of(sum, rank));
  return sum;
}

}  // namespace regatta
