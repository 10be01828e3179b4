// The numbers here are the positions of fields in the zip format's headers. A module has at most
// 4 GiB, so the 32-bit fields say all.
#include "common/results/module_records.h"

#include <cstring>

#include "common/base/file.h"
#include "common/tensor/dtype.h"

namespace regatta {
namespace {

constexpr std::string_view kDirectoryEntry = "PK\1\2";
constexpr std::string_view kDirectoryEnd = "PK\5\6";
constexpr std::string_view kDataDescriptor = "PK\7\10";
constexpr uint64_t kHasDescriptor = 1 << 3;

}  // namespace

ModuleRecords::ModuleRecords(std::string& file) : file_(file) {
  const size_t end = file.rfind(kDirectoryEnd);
  if (end == std::string::npos) return;
  for (uint64_t entry = Number(end + 16, 4); Text(entry, 4) == kDirectoryEntry;
       entry += 46 + Number(entry + 28, 2) + Number(entry + 30, 2) + Number(entry + 32, 2))
    Add(entry);
}

std::string_view ModuleRecords::Text(uint64_t at, uint64_t bytes) const {
  return at < file_.size() ? std::string_view(file_).substr(at, bytes) : "";
}

uint64_t ModuleRecords::Number(uint64_t at, uint64_t bytes) const {
  uint64_t value = 0;
  Text(at, bytes).copy(reinterpret_cast<char*>(&value), bytes);
  return value;
}

void ModuleRecords::Add(uint64_t entry) {
  const Path name = Text(entry + 46, Number(entry + 28, 2));
  const bool stored = Number(entry + 10, 2) == 0;
  if (!stored || std::distance(name.begin(), name.end()) != 3 ||
      name.parent_path().filename() != "data")
    return;
  const uint64_t header = Number(entry + 42, 4);
  const uint64_t start = header + 30 + Number(header + 26, 2) + Number(header + 28, 2);
  const uint64_t bytes = Number(entry + 24, 4);
  if (start + bytes > entry) return;
  uint64_t own = header + 14;
  if ((Number(entry + 8, 2) & kHasDescriptor) != 0)
    own = start + bytes + (Text(start + bytes, 4) == kDataDescriptor ? 4 : 0);
  if (bytes > 0 && entry + 46 < file_.size()) records_[start] = {bytes, {own, entry + 16}};
}

std::span<char> ModuleRecords::At(uint64_t start) {
  const auto record = records_.find(start);
  if (record == records_.end()) return {};
  return std::span(file_).subspan(start, record->second.bytes);
}

void ModuleRecords::Seal() {
  for (const auto& [start, record] : records_) {
    const uint32_t crc = Crc32(Text(start, record.bytes));
    for (const uint64_t at : record.checksums) std::memcpy(&file_[at], &crc, sizeof crc);
  }
}

}  // namespace regatta
