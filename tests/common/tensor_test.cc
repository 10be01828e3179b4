#include <cmath>
#include <limits>

#include "common/tensor/stream.h"
#include "common/tensor/tensor_file.h"
#include "tests/support.h"

namespace regatta {
namespace {

Layout MixedLayout() {
  return {{"odd", DType::kBF16, {3}, v1::TENSOR_ROLE_PARAMETER, {"tied"}},
          {"large", DType::kF32, {3, 100000}},
          {"none", DType::kF32, {0, 5}},
          {"count", DType::kI64, {}, v1::TENSOR_ROLE_BUFFER}};
}

std::vector<v1::TensorChunk> ChunksOf(const Layout& layout, const ChunkSource& source) {
  std::vector<v1::TensorChunk> chunks;
  v1::TensorChunk chunk;
  EXPECT_TRUE(SendTensors(layout, source, chunk, [&] {
                chunks.push_back(chunk);
                return true;
              }).ok());
  return chunks;
}

std::vector<v1::TensorChunk> PatternChunks(const Layout& layout) {
  return ChunksOf(layout, [](size_t tensor, uint64_t offset, std::span<char> out) {
    for (char& byte : out) byte = static_cast<char>((tensor + offset++) % 61);
    return Crc32({out.data(), out.size()});
  });
}

absl::StatusOr<uint32_t> Receive(const Layout& layout, const std::vector<v1::TensorChunk>& chunks,
                                 const Path& path) {
  size_t taken = 0;
  return ReceiveFile(
      layout, [&] { return taken < chunks.size() ? &chunks[taken++] : nullptr; }, path);
}

std::string WithHeader(const std::string& json, size_t data_bytes) {
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + json + std::string(data_bytes, 0);
}

TEST(TensorStream, RoundTripsThroughAFileWithEveryTensorAligned) {
  const TempFolder folder;
  const Layout layout = MixedLayout();
  const std::vector<v1::TensorChunk> sent = PatternChunks(layout);
  ASSERT_EQ(sent.size(), 4);
  const uint32_t digest = Receive(layout, sent, folder / "f").value();
  TensorReader reader = TensorReader::OpenStored(folder / "f", digest).value();
  ASSERT_EQ(reader.layout(), layout);
  const std::vector<v1::TensorChunk> again = ChunksOf(layout, FileSource(reader, layout));
  for (size_t i = 0; i < sent.size(); ++i) {
    EXPECT_EQ(again[i].SerializeAsString(), sent[i].SerializeAsString());
    EXPECT_EQ(reader.FileOffset(i) % ElementSize(layout[i].dtype), 0);
  }
}

TEST(TensorStream, RefusesWhatIsMissingRepeatedReorderedOrDamaged) {
  const TempFolder folder;
  using Chunks = std::vector<v1::TensorChunk>;
  const auto verdict = [&](void (*harm)(Chunks&)) {
    Chunks chunks = PatternChunks(MixedLayout());
    harm(chunks);
    return RejectionOf(Receive(MixedLayout(), chunks, folder / "f").status());
  };
  EXPECT_EQ(verdict([](Chunks& c) { c.pop_back(); }), Rejection::kTruncated);
  EXPECT_EQ(verdict([](Chunks& c) { c.push_back(c.back()); }), Rejection::kInvalid);
  EXPECT_EQ(verdict([](Chunks& c) { std::swap(c[1], c[2]); }), Rejection::kInvalid);
  EXPECT_EQ(verdict([](Chunks& c) { c[0].mutable_data()->append("xx"); }), Rejection::kInvalid);
  EXPECT_EQ(verdict([](Chunks& c) { c[1].mutable_data()->pop_back(); }), Rejection::kInvalid);
  EXPECT_EQ(verdict([](Chunks& c) { (*c[2].mutable_data())[7] ^= 1; }), Rejection::kChecksum);
  EXPECT_EQ(verdict([](Chunks& c) {
              c[0].mutable_data()->replace(4, 2, "\x80\x7F");
              c[0].set_crc32(Crc32(c[0].data()));
            }),
            Rejection::kNonFinite);
}

TEST(TensorFile, NoticesAnyOneChangedOrMissingByte) {
  const TempFolder folder;
  const Layout layout = {{"a", DType::kF32, {5}}, {"b", DType::kU8, {3}}};
  const uint32_t digest = Receive(layout, PatternChunks(layout), folder / "f").value();
  const std::string sound = ReadWholeFile(folder / "f", 1 << 20).value();
  const auto check = [&](const std::string& bytes) {
    absl::StatusOr<TensorReader> reader =
        TensorReader::OpenStored(folder.Write("f", bytes), digest);
    return reader.ok() ? reader->Verify().status() : reader.status();
  };
  ASSERT_OK(check(sound));
  for (size_t at = 0; at < sound.size(); ++at) {
    std::string changed = sound;
    changed[at] ^= static_cast<char>(1 << at % 8);
    EXPECT_TRUE(absl::IsDataLoss(check(changed))) << at;
    EXPECT_TRUE(absl::IsDataLoss(check(sound.substr(0, at)))) << at;
  }
}

TEST(TensorFile, SaysWhatIsWrongWithAUsersFile) {
  const TempFolder folder;
  const auto tensor = [](const std::string& dtype, const std::string& shape,
                         const std::string& offsets) {
    return absl::StrCat(R"({"w": {"dtype": ")", dtype, R"(", "shape": )", shape,
                        R"(, "data_offsets": )", offsets, "}}");
  };
  ASSERT_OK(
      TensorReader::OpenGiven(folder.Write("f", WithHeader(tensor("F32", "[2]", "[0, 8]"), 8)))
          .status());
  for (const auto& [bytes, message] : std::vector<std::pair<std::string, std::string>>{
           {"PK\3\4 and so on", "torch.save wrote it"},
           {std::string(16, '\x7F'), "claims a header"},
           {WithHeader(std::string(1000, '['), 0), "nested too deeply"},
           {WithHeader(tensor("F32", "[2]", "[0, 8]"), 7), "it is truncated"},
           {WithHeader(tensor("F32", "[3]", "[0, 8]"), 8), "do not fit its shape"},
           {WithHeader(tensor("F32", "[-2]", "[0, 8]"), 8), "not a whole number"},
           {WithHeader(tensor("F32", "[2]", "[4, 12]"), 12), "leave gaps"},
           {WithHeader(tensor("F32", "[4611686018427387904]", "[0, 0]"), 0), "limit of 1 TiB"},
           {WithHeader(tensor("C64", "[1]", "[0, 8]"), 8), "unsupported dtype"},
           {WithHeader(R"({"w": 3})", 0), "malformed"}}) {
    EXPECT_TRUE(FailsWith(TensorReader::OpenGiven(folder.Write("f", bytes)), message));
  }
}

TEST(DTypes, EverySixteenBitValueSurvivesWideningAndIsJudgedRightly) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
      const std::string bytes = {static_cast<char>(bits), static_cast<char>(bits >> 8)};
      double value = 0;
      Widen(dtype, bytes, {&value, 1});
      ASSERT_EQ(AllFinite(dtype, bytes), std::isfinite(value));
      std::string back(2, 0);
      Narrow(dtype, {&value, 1}, back);
      ASSERT_TRUE(back == bytes || std::isnan(value)) << bits;
    }
  }
}

TEST(DTypes, TheChecksumIsZlibs) {
  EXPECT_EQ(Crc32("123456789"), 0xCBF43926);
  EXPECT_EQ(JoinCrc32(Crc32("1234"), Crc32("56789"), 5), 0xCBF43926);
}

}  // namespace
}  // namespace regatta
