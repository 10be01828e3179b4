#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace regatta {

// The records of tensors in a TorchScript file, to be changed where they lie. A zip library would
// write the archive anew, and lose their alignment.
class ModuleRecords {
 public:
  // `file` must outlive it. A damaged archive has no records, or fewer.
  explicit ModuleRecords(std::string& file);

  // The record whose bytes start there in the file. Empty if none does.
  std::span<char> At(uint64_t start);
  // Brings the archive's checksums up to date.
  void Seal();

 private:
  struct Record {
    uint64_t bytes = 0;
    // Where the archive has its CRC-32.
    std::vector<uint64_t> checksums;
  };

  std::string_view Text(uint64_t at, uint64_t bytes) const;
  uint64_t Number(uint64_t at, uint64_t bytes) const;
  void Add(uint64_t entry);

  std::string& file_;
  std::map<uint64_t, Record> records_;
};

}  // namespace regatta
