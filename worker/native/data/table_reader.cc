#include "worker/native/data/table_reader.h"

#include <algorithm>
#include <cmath>

#include "common/base/text.h"
#include "common/job/encoding.h"
#include "worker/native/data/cells.h"

namespace regatta {
namespace {

// Encodes a row's cells: numbers are standardised, categories become one-hot, and a missing cell
// gives zeros.
class TableReader final : public SampleReader {
 public:
  explicit TableReader(std::shared_ptr<const Cells> cells) : cells_(std::move(cells)) {}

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

  // The data's own digest covers every cell, so this is needed only to hold rows out.
  absl::StatusOr<uint32_t> Digest(uint32_t row) const override {
    return cells_->digests.empty() ? 0 : cells_->digests[row];
  }

 private:
  struct Input {
    size_t column;
    size_t offset;
    double mean;
    double spread;
    // For each of this file's categories: its place among the agreed ones, or -1.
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
  std::vector<Input> inputs_;
};

}  // namespace

std::shared_ptr<const SampleReader> MakeTableReader(std::shared_ptr<const Cells> cells) {
  return std::make_shared<TableReader>(std::move(cells));
}

}  // namespace regatta
