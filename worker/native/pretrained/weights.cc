#include "worker/native/pretrained/weights.h"

#include <sys/mman.h>

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/native/data/watched_files.h"
#include "worker/native/huggingface/cache.h"
#include "worker/native/pretrained/config.h"

namespace regatta {
namespace {

constexpr uint64_t kBlockValues = 1 << 18;

absl::StatusOr<std::set<std::string>> ListShards(const Path& index) {
  ASSIGN_OR_RETURN(const Json json, ReadSettingsFile(index));
  std::set<std::string> names;
  for (const Json& name : json.value("weight_map", Json::object())) {
    if (!name.is_string() || absl::StrContains(name.get<std::string>(), '/')) {
      return absl::InvalidArgumentError(index.string() +
                                        " names a shard that is not a file beside it.");
    }
    names.insert(name);
  }
  if (names.empty()) return absl::InvalidArgumentError(index.string() + " names no shards.");
  return names;
}

bool CanBeMapped(const TensorReader& file) {
  for (size_t i = 0; i < file.layout().size(); ++i) {
    const DType dtype = file.layout()[i].dtype;
    if (IsFloating(dtype) && (dtype != DType::kF32 || file.FileOffset(i) % sizeof(float) != 0))
      return false;
  }
  return true;
}

absl::Status WriteAsFloat32(TensorReader& file, const Path& path, const DataContext& context) {
  Layout layout = file.layout();
  std::erase_if(layout, [](const TensorInfo& tensor) { return !IsFloating(tensor.dtype); });
  for (TensorInfo& tensor : layout) tensor.dtype = DType::kF32;
  ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(path, layout));
  std::string bytes;
  std::vector<double> values;
  for (size_t from = 0, to = 0; from < file.layout().size(); ++from) {
    const TensorInfo& tensor = file.layout()[from];
    if (!IsFloating(tensor.dtype)) continue;
    for (uint64_t left = tensor.Elements(); left > 0; left -= values.size()) {
      values.resize(std::min(left, kBlockValues));
      bytes.resize(values.size() * ElementSize(tensor.dtype));
      RETURN_IF_ERROR(file.Read(from, bytes).status());
      Widen(tensor.dtype, bytes, values);
      bytes.resize(values.size() * sizeof(float));
      Narrow(DType::kF32, values, bytes);
      RETURN_IF_ERROR(writer.Append(to, bytes));
      context.tick();
    }
    ++to;
  }
  return writer.Finish().status();
}

// A float32 copy of the file, in the cache. One trainer converts the file while the others wait. A
// damaged copy is made again.
absl::StatusOr<TensorReader> Converted(TensorReader& file, uint32_t crc,
                                       const DataContext& context) {
  const Path folder = context.cache_dir / "weights";
  const Path path = folder / absl::StrFormat("%08x%08x.safetensors", file.digest(), crc);
  RETURN_IF_ERROR(MakeFolders(context.cache_dir));
  RETURN_IF_ERROR(MakePrivateFolders(folder));
  ASSIGN_OR_RETURN(const File lock, File::OpenLocked(path.string() + ".lock", /*wait=*/true));
  if (auto cached = TensorReader::OpenStored(path); cached.ok() && cached->Verify().ok())
    return cached;
  const ScratchPath fresh(path.string() + ".new");
  RETURN_IF_ERROR(WriteAsFloat32(file, fresh.path(), context));
  RETURN_IF_ERROR(Rename(fresh.path(), path));
  return TensorReader::OpenStored(path);
}

}  // namespace

absl::StatusOr<Path> LocatePretrained(const v1::Pretrained& source, const DataContext& context) {
  if (source.has_hub()) {
    return FetchFromHub(source.hub(), source.revision(), Wanted::kEverything, context.tick,
                        context.public_models_only ? context.cache_dir / "public-models" : Path());
  }
  ASSIGN_OR_RETURN(Path folder, context.Resolve(source.path()));
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    RETURN_IF_ERROR(context.Resolve(entry.path()).status());
  }
  if (error) return FileError(error.value(), "read the folder", folder);
  return folder;
}

absl::StatusOr<std::vector<TensorReader>> OpenWeightFiles(const Path& folder) {
  std::set<std::string> names = {"model.safetensors"};
  if (!Exists(folder / *names.begin())) {
    const Path index = folder / "model.safetensors.index.json";
    if (!Exists(index)) {
      return absl::InvalidArgumentError(absl::StrCat(
          folder.string(), " has neither model.safetensors nor ", index.filename().string(),
          ". Save the model again with save_pretrained: pickled weights are never loaded."));
    }
    ASSIGN_OR_RETURN(names, ListShards(index));
  }
  std::vector<TensorReader> files;
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(TensorReader file, TensorReader::OpenGiven(folder / name));
    files.push_back(std::move(file));
  }
  return files;
}

absl::StatusOr<uint32_t> DigestOfWeights(std::vector<TensorReader>& files) {
  uint32_t digest = 0;
  for (TensorReader& file : files) {
    ASSIGN_OR_RETURN(const uint32_t crc, file.Verify());
    digest = JoinCrc32(digest, crc, TotalBytes(file.layout()));
  }
  return digest;
}

absl::StatusOr<PretrainedWeights> PretrainedWeights::Map(const Path& folder,
                                                         const DataContext& context) {
  ASSIGN_OR_RETURN(std::vector<TensorReader> files, OpenWeightFiles(folder));
  PretrainedWeights weights;
  weights.folder_ = folder;
  for (TensorReader& file : files) {
    for (const TensorInfo& tensor : file.layout()) {
      if (weights.names_.insert(tensor.name).second) continue;
      return absl::InvalidArgumentError(
          absl::StrCat("two of its shards have the tensor ", Quoted(tensor.name),
                       ". Save the model again, into an empty folder."));
    }
    RETURN_IF_ERROR(WatchFile(file.path()));
    ASSIGN_OR_RETURN(const uint32_t crc, file.Verify());
    weights.digest_ = JoinCrc32(weights.digest_, crc, TotalBytes(file.layout()));
    context.tick();
    if (!CanBeMapped(file)) {
      ASSIGN_OR_RETURN(file, Converted(file, crc, context));
    }
    RETURN_IF_ERROR(weights.Add(file));
  }
  return weights;
}

absl::Status PretrainedWeights::Add(const TensorReader& file) {
  ASSIGN_OR_RETURN(const File opened, File::OpenToRead(file.path()));
  ASSIGN_OR_RETURN(const uint64_t bytes, opened.Size());
  void* start = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, opened.descriptor(), 0);
  if (start == MAP_FAILED) return FileError(errno, "map", file.path());
  const std::shared_ptr<char> mapping(static_cast<char*>(start),
                                      [bytes](char* whole) { munmap(whole, bytes); });
  for (size_t i = 0; i < file.layout().size(); ++i) {
    const TensorInfo& tensor = file.layout()[i];
    if (!IsFloating(tensor.dtype)) continue;
    tensors_[tensor.name] = {
        tensor.shape,
        {mapping, reinterpret_cast<const float*>(mapping.get() + file.FileOffset(i))}};
  }
  return absl::OkStatus();
}

const PretrainedWeights::Tensor* PretrainedWeights::Find(const std::string& name) const {
  auto found = tensors_.find(name);
  if (found == tensors_.end()) found = tensors_.find(BareName(name));
  return found == tensors_.end() ? nullptr : &found->second;
}

std::vector<std::string> PretrainedWeights::Unused(const std::vector<std::string>& used) const {
  std::set<std::string> rest = names_;
  for (const std::string& name : used) {
    if (rest.erase(name) == 0) rest.erase(BareName(name));
  }
  std::erase_if(rest, [](std::string_view name) {
    return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
           name.ends_with("rotary_emb.inv_freq");
  });
  return {rest.begin(), rest.end()};
}

absl::Status PretrainedWeights::KeepOwnHead(v1::Model& model) const {
  const Tensor* head = Find("lm_head.weight");
  const Tensor* table =
      Find(model.has_gpt2() ? "transformer.wte.weight" : "model.embed_tokens.weight");
  if (head == nullptr || table == nullptr ||
      (model.has_llama() && !model.llama().tie_word_embeddings()))
    return absl::OkStatus();
  const uint64_t count = TensorInfo{.name = "", .shape = head->shape}.Elements();
  if (head->shape == table->shape &&
      std::equal(head->values.get(), head->values.get() + count, table->values.get()))
    return absl::OkStatus();
  if (model.has_gpt2()) {
    return absl::InvalidArgumentError(
        "its lm_head.weight differs from its embedding, but gpt2 ties the two. To train without "
        "that head, remove it from the checkpoint.");
  }
  model.mutable_llama()->set_tie_word_embeddings(false);
  return absl::OkStatus();
}

}  // namespace regatta
