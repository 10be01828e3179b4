#include "worker/native/text/json_records.h"

#include <istream>
#include <nlohmann/json.hpp>
#include <streambuf>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/native/text/withheld.h"

namespace regatta {
namespace {

constexpr std::string_view kRecordsRemedy =
    "Write one JSON object on each line, or one array of objects.";

// A TextFile as a stream, from which the JSON library takes one value at a time. The stream ends
// early if the file cannot be read, or if a value is too long: `status` then says why.
class JsonValueStream : private std::streambuf {
 public:
  explicit JsonValueStream(TextFile file) : file_(std::move(file)) {}

  // Passes over white space, and then over `c` if that comes next.
  bool Take(char c) {
    if (PeekPastSpace() != c) return false;
    sbumpc();
    return true;
  }

  bool AtEnd() { return PeekPastSpace() == traits_type::eof(); }

  // The line on which the next value begins.
  uint64_t NextLine() {
    PeekPastSpace();
    Settle();
    return file_.line();
  }

  absl::StatusOr<nlohmann::json> TakeValue() {
    first_line_ = NextLine();
    value_bytes_ = 0;
    in_value_ = true;
    try {
      nlohmann::json value;
      stream_ >> value;
      in_value_ = false;
      return value;
    } catch (const nlohmann::json::exception& error) {
      return Malformed(error.what());
    }
  }

  const absl::Status& status() const { return status_; }

 private:
  int PeekPastSpace() {
    int c = sgetc();
    while (c != traits_type::eof() && absl::ascii_isspace(c)) c = snextc();
    return c;
  }

  // Tells the file how much has been taken.
  void Settle() {
    const auto taken = static_cast<size_t>(gptr() - eback());
    if (taken == 0) return;
    after_newline_ = gptr()[-1] == '\n';
    value_bytes_ += taken;
    file_.Skip(taken);
    setg(gptr(), gptr(), egptr());
  }

  int underflow() override {
    Settle();
    if (status_.ok() && in_value_ && value_bytes_ > kMaxRowBytes) {
      status_ = LineError(first_line_, absl::StrCat("the record is longer than the limit of ",
                                                    FormatBytes(kMaxRowBytes), ". Split it."));
    }
    if (!status_.ok()) return traits_type::eof();
    const absl::StatusOr<std::string_view> ahead = file_.Peek(1);
    status_ = ahead.status();
    if (!ahead.ok() || ahead->empty()) return traits_type::eof();
    // A streambuf does not write to what it reads.
    char* begin = const_cast<char*>(ahead->data());
    setg(begin, begin, begin + ahead->size());
    return traits_type::to_int_type(*begin);
  }

  // The library's message starts with its own position, and echoes the input.
  absl::Status Malformed(std::string_view what) {
    if (const size_t at = what.find(" - "); at != what.npos) what.remove_prefix(at + 3);
    Settle();
    const uint64_t line = std::max(first_line_, file_.line() - (after_newline_ ? 1 : 0));
    const std::string record =
        line == first_line_ ? "" : absl::StrCat(", in the record from line ", first_line_);
    const std::string cause = FromData(Printable(what.substr(0, what.find("; last read")), 200));
    return LineError(line, absl::StrCat("this is not JSON: ", cause, record, ". ", kRecordsRemedy));
  }

  TextFile file_;
  std::istream stream_{this};
  absl::Status status_;
  // These three describe the value that is being taken.
  bool in_value_ = false;
  uint64_t first_line_ = 0;
  size_t value_bytes_ = 0;
  // Whether the last character taken ended a line.
  bool after_newline_ = false;
};

absl::Status TakeJsonRecord(JsonValueStream& values, const JsonRecordHandler& handle) {
  const uint64_t line = values.NextLine();
  ASSIGN_OR_RETURN(const nlohmann::json record, values.TakeValue());
  if (record.is_object()) return handle(record, line);
  return LineError(line, absl::StrCat("this is a JSON ", record.type_name(), ". ", kRecordsRemedy));
}

// Reads the rest of an array, after its opening bracket.
absl::Status TakeJsonArray(JsonValueStream& values, const JsonRecordHandler& handle) {
  for (bool first = true; !values.Take(']'); first = false) {
    if (values.AtEnd()) {
      return LineError(values.NextLine(), "the array is never closed. Is the file cut short?");
    }
    if (!first && !values.Take(',')) {
      return LineError(values.NextLine(), "a comma is missing between two records. Add it.");
    }
    RETURN_IF_ERROR(TakeJsonRecord(values, handle));
  }
  if (values.AtEnd()) return absl::OkStatus();
  return LineError(values.NextLine(),
                   absl::StrCat("more follows the end of the array. ", kRecordsRemedy));
}

}  // namespace

absl::Status ReadJsonRecords(TextFile file, const JsonRecordHandler& handle) {
  JsonValueStream values(std::move(file));
  absl::Status read;
  if (values.Take('[')) read = TakeJsonArray(values, handle);
  while (read.ok() && !values.AtEnd()) read = TakeJsonRecord(values, handle);
  // A stream that ended early looks like bad JSON, or like the file's end.
  RETURN_IF_ERROR(values.status());
  return read;
}

}  // namespace regatta
