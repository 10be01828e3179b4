#include "common/tensor/tensor_file.h"

#include <algorithm>
#include <array>
#include <bit>

#include "absl/log/absl_check.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr size_t kLengthBytes = 8;
constexpr size_t kVerifyBytes = 1 << 18;

absl::Status NotSafetensors(const Path& path, std::string_view why) {
  return absl::DataLossError(
      absl::StrCat(Printable(path.string()), " is not a valid safetensors file: ", why));
}

}  // namespace

TensorReader::TensorReader(File file, std::shared_ptr<const Index> index)
    : file_(std::move(file)),
      index_(std::move(index)),
      checks_sums_(!index_->header.checksums.empty()),
      cursors_(layout().size()) {}

absl::StatusOr<TensorReader> TensorReader::Open(const Path& path,
                                                std::shared_ptr<const Index> known) {
  ASSIGN_OR_RETURN(File file, File::OpenToRead(path));
  ASSIGN_OR_RETURN(const uint64_t size, file.Size());
  std::array<char, kLengthBytes> start{};
  RETURN_IF_ERROR(file.ReadAt(0, start));
  const auto length = std::bit_cast<uint64_t>(start);
  const std::string_view magic(start.data(), start.size());
  if (magic.starts_with("PK\3\4")) {
    return NotSafetensors(path, "torch.save wrote it. Use safetensors.torch.save_file instead.");
  }
  if (length > kMaxHeaderBytes || kLengthBytes + length > size) {
    return NotSafetensors(path, absl::StrCat("it claims a header of ", FormatBytes(length), "."));
  }
  std::string text(length, '\0');
  RETURN_IF_ERROR(file.ReadAt(kLengthBytes, text));
  const uint32_t digest = Crc32(text, Crc32(magic));
  if (known != nullptr && known->digest == digest)
    return TensorReader(std::move(file), std::move(known));
  absl::StatusOr<SafetensorsHeader> header = DecodeHeader(text, size - kLengthBytes - length);
  if (!header.ok()) return NotSafetensors(path, header.status().message());
  Index index{*std::move(header), kLengthBytes + length, digest, {}};
  for (size_t i = 0; const TensorInfo& tensor : index.header.layout)
    index.places[tensor.name] = i++;
  return TensorReader(std::move(file), std::make_shared<const Index>(std::move(index)));
}

absl::StatusOr<TensorReader> TensorReader::OpenGiven(const Path& path) {
  absl::StatusOr<TensorReader> reader = Open(path, nullptr);
  if (!reader.ok()) return absl::InvalidArgumentError(reader.status().message());
  // Other tools may have changed the tensors and kept the metadata.
  reader->checks_sums_ = false;
  return reader;
}

absl::StatusOr<TensorReader> TensorReader::OpenStored(const Path& path,
                                                      std::optional<uint32_t> digest,
                                                      std::shared_ptr<const Index> known) {
  absl::StatusOr<TensorReader> reader = Open(path, std::move(known));
  if (absl::IsNotFound(reader.status())) return absl::DataLossError(reader.status().message());
  if (reader.ok() &&
      (!reader->checks_sums_ || reader->digest() != digest.value_or(reader->digest()))) {
    return absl::DataLossError(absl::StrCat(path.string(), " is damaged: its header has changed"));
  }
  return reader;
}

std::optional<size_t> TensorReader::Find(const std::string& name) const {
  const auto found = index_->places.find(name);
  return found == index_->places.end() ? std::nullopt : std::optional(found->second);
}

absl::StatusOr<uint32_t> TensorReader::Read(size_t tensor, std::span<char> out) {
  Cursor& cursor = cursors_[tensor];
  const TensorInfo& info = layout()[tensor];
  ABSL_CHECK_LE(cursor.offset + out.size(), info.Bytes());
  RETURN_IF_ERROR(file_.ReadAt(FileOffset(tensor) + cursor.offset, out));
  const uint32_t crc = Crc32({out.data(), out.size()});
  cursor = {cursor.offset + out.size(), JoinCrc32(cursor.crc, crc, out.size())};
  if (cursor.offset < info.Bytes()) return crc;
  const uint32_t whole = std::exchange(cursor, {}).crc;
  if (checks_sums_ && whole != index_->header.checksums[tensor]) {
    return absl::DataLossError(absl::StrCat(path().string(), " is damaged: tensor ",
                                            Quoted(info.name), " fails its checksum"));
  }
  return crc;
}

absl::StatusOr<uint32_t> TensorReader::Verify() {
  uint32_t all = 0;
  std::string buffer(kVerifyBytes, '\0');
  for (size_t tensor = 0; tensor < layout().size(); ++tensor) {
    for (uint64_t left = layout()[tensor].Bytes(); left > 0;) {
      const size_t size = std::min<uint64_t>(left, buffer.size());
      ASSIGN_OR_RETURN(const uint32_t crc, Read(tensor, std::span(buffer).first(size)));
      all = JoinCrc32(all, crc, size);
      left -= size;
    }
  }
  return all;
}

TensorWriter::TensorWriter(File file, SafetensorsHeader header, uint64_t data_start)
    : file_(std::move(file)),
      header_(std::move(header)),
      data_start_(data_start),
      written_(header_.layout.size()) {}

absl::StatusOr<TensorWriter> TensorWriter::Create(const Path& path, Layout layout) {
  RETURN_IF_ERROR(CheckLayout(layout));
  SafetensorsHeader header = PlanHeader(std::move(layout));
  const uint64_t data_start = EncodeHeader(header).size();
  if (data_start > kMaxHeaderBytes) {
    return absl::InvalidArgumentError("the tensors' names do not fit in a header of 32 MiB.");
  }
  ASSIGN_OR_RETURN(File file, File::Create(path));
  RETURN_IF_ERROR(file.Reserve(data_start + TotalBytes(header.layout)));
  return TensorWriter(std::move(file), std::move(header), data_start);
}

absl::Status TensorWriter::Append(size_t tensor, std::string_view bytes,
                                  std::optional<uint32_t> crc) {
  ABSL_CHECK_LE(written_[tensor] + bytes.size(), header_.layout[tensor].Bytes());
  RETURN_IF_ERROR(file_.WriteAt(data_start_ + header_.offsets[tensor] + written_[tensor], bytes));
  written_[tensor] += bytes.size();
  uint32_t& sum = header_.checksums[tensor];
  sum = crc ? JoinCrc32(sum, *crc, bytes.size()) : Crc32(bytes, sum);
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> TensorWriter::Finish() {
  for (size_t i = 0; i < written_.size(); ++i) {
    ABSL_CHECK_EQ(written_[i], header_.layout[i].Bytes());
  }
  const std::string header = EncodeHeader(header_);
  RETURN_IF_ERROR(file_.WriteAt(0, header));
  return Crc32(header);
}

}  // namespace regatta
