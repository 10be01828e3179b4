#include "worker/data/table_reader.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "common/base/random.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "common/tensor/dtype.h"
#include "worker/data/cells.h"

namespace regatta {
namespace {

class TableReader final : public SampleReader {
 public:
  explicit TableReader(std::shared_ptr<const Cells> cells) : cells_(std::move(cells)) {
    for (const TableColumn& column : cells_->columns) {
      // A row is the same row after others have been put before it.
      const bool counts = !column.identifier && !column.row_number && !IsNamedLikeRowNumber(column);
      name_hashes_.push_back(counts ? Crc32(column.name) | 1 : 0);
    }
  }

  absl::StatusOr<std::shared_ptr<const SampleReader>> Encoded(
      const v1::Table& table) const override {
    auto encoded = std::make_shared<TableReader>(cells_);
    for (size_t offset = 0; const v1::Column& column : table.columns()) {
      const auto own =
          std::ranges::lower_bound(cells_->columns, column.name(), {}, &TableColumn::name);
      if (own == cells_->columns.end() || own->name != column.name() || !Fits(*own, column)) {
        return absl::FailedPreconditionError("its column " + Quoted(column.name()) +
                                             " holds another kind of values than the job's. List "
                                             "it in data.csv.categories or data.csv.ignore.");
      }
      Input& input = encoded->inputs_.emplace_back(own - cells_->columns.begin(), offset,
                                                   column.mean(), SpreadOf(column));
      const Vocabulary agreed(column.categories());
      for (const std::string& word : own->vocabulary.words())
        input.places.push_back(agreed.Find(word).value_or(-1));
      offset += std::max(1, column.categories_size());
    }
    return encoded;
  }

  absl::Status Read(uint32_t row, std::optional<uint64_t> /*seed*/,
                    std::span<float> out) const override {
    std::ranges::fill(out, 0);
    const std::span<const double> cells = cells_->Row(row);
    for (const Input& input : inputs_) {
      const double cell = cells[input.column];
      if (std::isnan(cell)) continue;
      if (input.places.empty()) {
        out[input.offset] = static_cast<float>((cell - input.mean) / input.spread);
      } else if (const int32_t place = input.places[static_cast<size_t>(cell)]; place >= 0) {
        out[input.offset + place] = 1;
      }
    }
    return absl::OkStatus();
  }

  // It goes by values and names, so it is the same however the table was saved.
  absl::StatusOr<uint32_t> Digest(uint32_t row) const override {
    uint64_t sum = 0;
    for (size_t i = 0; const double cell : cells_->Row(row)) {
      const std::vector<std::string>& words = cells_->columns[i].vocabulary.words();
      const uint32_t name = name_hashes_[i++];
      if (name == 0 || std::isnan(cell)) continue;
      const uint64_t value = words.empty()
                                 ? std::bit_cast<uint64_t>(cell + 0.0)
                                 : Crc32(WithoutZeroDecimals(words[static_cast<size_t>(cell)]));
      sum += Random(Random(value).Next() ^ name).Next();
    }
    return static_cast<uint32_t>(sum >> 32);
  }

 private:
  struct Input {
    size_t column;
    size_t offset;
    double mean;
    double spread;
    // By own category: its place among the agreed ones, or -1.
    std::vector<int32_t> places = {};
  };

  static bool Fits(const TableColumn& own, const v1::Column& agreed) {
    using Kind = TableColumn::Kind;
    if (own.kind == Kind::kUnknown) return true;
    if (own.kind != Kind::kCategories)
      return own.kind == Kind::kNumbers && agreed.categories().empty();
    return !agreed.categories().empty() ||
           std::ranges::all_of(own.vocabulary.words(), IsPlaceholder);
  }

  std::shared_ptr<const Cells> cells_;
  // By column. Zero for one that plays no part in a row's digest.
  std::vector<uint32_t> name_hashes_;
  std::vector<Input> inputs_;
};

}  // namespace

std::shared_ptr<const SampleReader> MakeTableReader(std::shared_ptr<const Cells> cells) {
  return std::make_shared<TableReader>(std::move(cells));
}

}  // namespace regatta
