#include "worker/native/training/start.h"

#include <algorithm>
#include <iostream>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/base/text.h"
#include "common/job/adapters.h"
#include "common/results/model_files.h"
#include "worker/native/training/state.h"

namespace regatta {
namespace {

// From each name that a file may give a tensor to the model's own.
using Spellings = std::map<std::string, std::string>;

// These wrappers may be around any part of a model, and not only the whole.
std::string WithoutInnerWrappers(std::string_view name) {
  return absl::StrReplaceAll(
      name,
      {{"_orig_mod.", ""}, {"_checkpoint_wrapped_module.", ""}, {"_fsdp_wrapped_module.", ""}});
}

Spellings SpellingsOf(const State& model) {
  Spellings spellings;
  for (const NamedTensor& tensor : model) {
    std::vector<std::string> names = tensor.aliases;
    names.push_back(tensor.name);
    for (const std::string& name : names) spellings[WithoutInnerWrappers(name)] = name;
    if (tensor.name.ends_with(kFactorA) || tensor.name.ends_with(kFactorB))
      spellings[PeftName(tensor.name)] = tensor.name;
  }
  return spellings;
}

// The length of a wrapper's prefix, such as "module.". Of the prefixes that all the names share, it
// is the shortest whose removal leaves the most names known.
size_t WrapperLength(const std::vector<std::string>& names, const Spellings& spellings) {
  size_t best = 0;
  ptrdiff_t most = 0;
  for (size_t length = 0; !names.empty();) {
    const std::string prefix = names[0].substr(0, length);
    if (!std::ranges::all_of(names, [&](const auto& name) { return name.starts_with(prefix); }))
      break;
    const ptrdiff_t known = std::ranges::count_if(
        names, [&](const auto& name) { return spellings.contains(name.substr(length)); });
    if (known > most) best = length;
    most = std::max(most, known);
    length = names[0].find('.', length) + 1;
    if (length == 0) break;
  }
  return best;
}

// What an adapter of one expert lacks: both factors of a layer, or a rank that `hetlora` shrinks.
State LackedByAdapter(const std::set<std::string>& given, const State& model) {
  State lacked;
  std::vector<std::string_view> layers;
  for (const NamedTensor& tensor : model) {
    if (ExpertOf(tensor.name).value_or(0) > 0) return {};
    std::string_view layer = tensor.name;
    if (layer.ends_with(kActiveRank) && !given.contains(tensor.name)) lacked.push_back(tensor);
    const bool first = absl::ConsumeSuffix(&layer, kFactorA);
    if (!first && !absl::ConsumeSuffix(&layer, kFactorB)) continue;
    if (given.contains(absl::StrCat(layer, kFactorA)) ||
        given.contains(absl::StrCat(layer, kFactorB)))
      continue;
    lacked.push_back(tensor);
    if (first) layers.push_back(layer);
  }
  if (!layers.empty()) {
    std::cerr << absl::StrCat("model.init_from has no adapter for ",
                              Counted(layers.size(), "layer"), ", such as ", layers[0],
                              ". The job trains new ones there.\n");
  }
  return lacked;
}

}  // namespace

Bundle NamedForModel(Bundle given, const State& model) {
  const Spellings spellings = SpellingsOf(model);
  std::vector<std::string> names;
  names.reserve(given.layout.size());
  for (const TensorInfo& tensor : given.layout) names.push_back(WithoutInnerWrappers(tensor.name));
  const size_t wrapper = WrapperLength(names, spellings);
  Layout layout = given.layout;
  std::set<std::string> taken;
  bool any_known = false;
  for (size_t i = 0; i < names.size(); ++i) {
    const auto known = spellings.find(names[i].substr(wrapper));
    if (known != spellings.end()) layout[i].name = known->second;
    any_known = any_known || known != spellings.end();
    // Two given tensors map to one of the model's. They keep their own names, so that MatchTensors
    // refuses them.
    if (!taken.insert(layout[i].name).second) return given;
  }
  const Bundle fresh = BundleOf(any_known ? LackedByAdapter(taken, model) : State());
  layout.insert(layout.end(), fresh.layout.begin(), fresh.layout.end());
  return {std::move(layout), [given = std::move(given), fresh](size_t i) {
            return i < given.layout.size() ? given.read(i) : fresh.read(i - given.layout.size());
          }};
}

}  // namespace regatta
