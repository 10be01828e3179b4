#include "worker/native/data/idx.h"

#include <zlib-ng.h>

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/native/data/labels.h"
#include "worker/native/data/subset.h"

namespace regatta {
namespace {

constexpr uint8_t kUnsignedBytes = 0x08;
constexpr size_t kMaxIdxDimensions = 3;
constexpr double kMaxBytes = 64.0 * (1 << 30);
constexpr size_t kIdxReadBytes = 1 << 20;
// The most memory that is reserved on the word of a file's header alone.
constexpr size_t kTrustedBytes = 128 << 20;

absl::Status Bad(const Path& path, std::string_view problem) {
  return absl::DataLossError(absl::StrCat(path.string(), " ", problem));
}

// Appends `count` bytes to `out`, or as many as there are. zlib passes plain files through.
void ReadUpTo(gzFile file, size_t count, std::vector<uint8_t>& out) {
  out.reserve(out.size() + std::min(count, kTrustedBytes));
  while (count > 0) {
    const size_t before = out.size();
    const size_t wanted = std::min(count, kIdxReadBytes);
    out.resize(before + wanted);
    const size_t got = std::max(zng_gzread(file, &out[before], wanted), 0);
    out.resize(before + got);
    count = got == wanted ? count - got : 0;
  }
}

absl::Status ReadHeader(gzFile file, IdxFile& idx) {
  std::vector<uint8_t>& header = idx.header;
  ReadUpTo(file, 4, header);
  if (header.size() < 4 || header[0] != 0 || header[1] != 0) {
    return Bad(idx.path, "is not an IDX file. Get it again.");
  }
  const size_t dimensions = header[3];
  if (header[2] != kUnsignedBytes || dimensions == 0 || dimensions > kMaxIdxDimensions) {
    return Bad(idx.path, "does not hold labels or grey images as unsigned bytes.");
  }
  ReadUpTo(file, 4 * dimensions, header);
  if (header.size() < 4 + 4 * dimensions) return Bad(idx.path, "is truncated in its header.");
  for (size_t at = 4; at < header.size(); at += 4) {
    idx.shape.push_back(uint32_t{header[at]} << 24 | header[at + 1] << 16 | header[at + 2] << 8 |
                        header[at + 3]);
  }
  return absl::OkStatus();
}

absl::StatusOr<Samples> Pair(IdxFile& images, const IdxFile& labels) {
  if (images.shape.size() != 3 || images.shape[1] == 0 || images.shape[2] == 0) {
    return Bad(images.path, "does not hold images of [count, height, width].");
  }
  if (labels.shape.size() != 1 || labels.shape[0] != images.shape[0]) {
    return Bad(labels.path,
               absl::StrCat("has the shape [", absl::StrJoin(labels.shape, ", "),
                            "], but there are ", Counted(images.shape[0], "image"), "."));
  }
  return Samples{.shape = {1, images.shape[1], images.shape[2]},
                 .pixels = std::move(images.values),
                 .floats = {},
                 .labels = {labels.values.begin(), labels.values.end()}};
}

absl::Status Relabel(std::string_view name, ArrayLabels& labels, Samples& part) {
  Samples kept;
  for (uint32_t row = 0; row < part.size(); ++row)
    RETURN_IF_ERROR(
        labels.Add(row, std::array{static_cast<double>(part.labels[row])}, /*whole=*/true, kept));
  part = Subset(part, kept.rows);
  part.labels = std::move(kept.labels);
  return labels.EndPart(name, part);
}

}  // namespace

std::optional<Path> FindIdxFile(const Path& folder, std::string_view name) {
  // Unpacking on Windows, and some mirrors, give "train-images.idx3-ubyte".
  const std::string dotted = absl::StrReplaceAll(name, {{"-idx", ".idx"}});
  for (const std::string& spelling :
       {std::string(name), absl::StrCat(name, ".gz"), dotted, dotted + ".gz"}) {
    std::error_code missing;
    if (std::filesystem::is_regular_file(folder / spelling, missing)) return folder / spelling;
  }
  return std::nullopt;
}

absl::StatusOr<IdxFile> ReadIdxFile(const Path& path) {
  const std::unique_ptr<gzFile_s, int32_t (*)(gzFile)> file(zng_gzopen(path.c_str(), "rbe"),
                                                            zng_gzclose);
  if (file == nullptr) return FileError(errno, "read", path);
  IdxFile idx;
  idx.path = path;
  RETURN_IF_ERROR(ReadHeader(file.get(), idx));
  double claimed = 1;
  for (const uint32_t extent : idx.shape) claimed *= extent;
  if (claimed > kMaxBytes) return Bad(path, "claims more than the limit of 64 GiB.");
  const auto expected = static_cast<size_t>(claimed);
  // Asking for one byte more reaches the gzip trailer, which holds the checksum.
  ReadUpTo(file.get(), expected + 1, idx.values);
  int32_t error = Z_OK;
  zng_gzerror(file.get(), &error);
  if (error != Z_OK && error != Z_BUF_ERROR) return Bad(path, "is damaged. Get it again.");
  if (idx.values.size() > expected) return Bad(path, "is longer than its header says.");
  if (idx.values.size() < expected || error == Z_BUF_ERROR) {
    return Bad(path, absl::StrCat("is truncated, after ", idx.values.size(), " of ", expected,
                                  " bytes of data. Get it again."));
  }
  return idx;
}

absl::StatusOr<Dataset> AssembleIdx(std::array<IdxFile, 4> files) {
  Dataset data;
  ASSIGN_OR_RETURN(data.train, Pair(files[0], files[1]));
  ASSIGN_OR_RETURN(data.test, Pair(files[2], files[3]));
  if (data.test.shape != data.train.shape) {
    return Bad(files[2].path, "holds images of another size than the training images.");
  }
  int32_t largest = 1;
  for (const Samples* part : {&data.train, &data.test}) {
    for (const int32_t label : part->labels) largest = std::max(largest, label);
  }
  data.found.set_classes(largest + 1);
  data.found.set_input_type("bytes");
  data.found.set_divide_by(255);
  return data;
}

absl::StatusOr<Dataset> LoadIdx(const v1::JobSpec& spec, const DataContext& context) {
  ASSIGN_OR_RETURN(const Path folder, context.ResolveForShard(spec.data().idx().path()));
  std::array<IdxFile, 4> files;
  for (size_t i = 0; i < files.size(); ++i) {
    const std::optional<Path> found = FindIdxFile(folder, kIdxNames[i]);
    if (!found) {
      return absl::NotFoundError(absl::StrCat("there is no ", (folder / kIdxNames[i]).string(),
                                              " (or .gz). Check data.idx.path and --data-dir."));
    }
    RETURN_IF_ERROR(context.Resolve(*found).status());
    ASSIGN_OR_RETURN(files[i], ReadIdxFile(*found));
  }
  ASSIGN_OR_RETURN(Dataset data, AssembleIdx(std::move(files)));
  if (ClassBook(spec, context).plain()) return data;
  ArrayLabels labels(spec, context, data.found);
  RETURN_IF_ERROR(Relabel("training", labels, data.train));
  RETURN_IF_ERROR(Relabel("test", labels, data.test));
  labels.Finish();
  return data;
}

}  // namespace regatta
