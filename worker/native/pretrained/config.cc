#include "worker/native/pretrained/config.h"

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/resolve_parts.h"
#include "common/job/traits.h"
#include "common/json/read_message.h"

namespace regatta {
namespace {

constexpr size_t kMaxFileBytes = 32 << 20;

Json ValueOf(const Json& object, const std::string& key) {
  return object.is_object() ? object.value(key, Json()) : Json();
}

// Checks that each field for which we have no setting has a value that our model computes.
absl::Status CheckFixedFields(const Json& config, bool gpt2) {
  const Json fixed = gpt2 ? Json{{"activation_function",
                                  Json::array({"gelu_new", "gelu_pytorch_tanh", "gelu_fast"})},
                                 {"scale_attn_weights", Json::array({true})},
                                 {"scale_attn_by_inverse_layer_idx", Json::array({false})},
                                 {"add_cross_attention", Json::array({false})},
                                 {"tie_word_embeddings", Json::array({true})}}
                          : Json{{"hidden_act", Json::array({"silu", "swish"})},
                                 {"partial_rotary_factor", Json::array({1})}};
  for (const auto& [key, allowed] : fixed.items()) {
    const Json value = ValueOf(config, key);
    if (value.is_null() || std::ranges::count(allowed, value) > 0) continue;
    return absl::InvalidArgumentError(absl::StrCat("its ", key, " is ", Printable(value.dump(), 60),
                                                   ", and only ", allowed[0].dump(),
                                                   " is supported."));
  }
  if (ValueOf(config, "quantization_config").is_null()) return absl::OkStatus();
  return absl::InvalidArgumentError("it is quantised. Use the model that it was made from.");
}

Json FieldsOf(const google::protobuf::Descriptor& type, const Json& config) {
  Json known = Json::object();
  for (int i = 0; i < type.field_count(); ++i) {
    const std::string name(type.field(i)->name());
    known[name] = ValueOf(config, name);
  }
  return known;
}

// transformers 5 has moved `rope_theta` and `rope_scaling` into `rope_parameters`.
absl::Status ReadRope(const Json& config, Json& fields) {
  Json rope = ValueOf(config, "rope_scaling");
  if (rope.is_null()) rope = ValueOf(config, "rope_parameters");
  if (!ValueOf(rope, "rope_theta").is_null()) fields["rope_theta"] = rope["rope_theta"];
  Json kind = ValueOf(rope, "rope_type");
  if (kind.is_null()) kind = ValueOf(rope, "type");
  fields["rope_scaling"] =
      kind == "llama3" ? FieldsOf(*v1::Model::Llama::RopeScaling::descriptor(), rope) : Json();
  if (kind.is_null() || kind == "default" || kind == "llama3") return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("its rope_type is ", Printable(kind.dump(), 60),
                   R"(, and only "default" and "llama3" are supported.)"));
}

// `pad_token_id` as a row of the embedding. A negative id counts from the end.
Json PaddingRow(const Json& config) {
  Json id = ValueOf(config, "pad_token_id");
  const Json rows = ValueOf(config, "vocab_size");
  if (!id.is_number_integer() || !rows.is_number_integer()) return id;
  if (id >= rows) return {};
  return id < 0 ? Json(id.get<int64_t>() + rows.get<int64_t>()) : id;
}

absl::StatusOr<v1::Model> ArchitectureOf(const v1::JobSpec& spec, const Json& config) {
  const std::string family(KindOf(spec.model()));
  if (const Json type = ValueOf(config, "model_type"); type != family) {
    return absl::InvalidArgumentError(
        absl::StrCat("its model_type is ", Printable(type.dump(), 60), ", but the job's model is ",
                     family, ". Only gpt2 and llama checkpoints load, each under its own name."));
  }
  const bool gpt2 = spec.model().has_gpt2();
  RETURN_IF_ERROR(CheckFixedFields(config, gpt2));
  Json fields =
      FieldsOf(gpt2 ? *v1::Model::Gpt2::descriptor() : *v1::Model::Llama::descriptor(), config);
  if (!gpt2) RETURN_IF_ERROR(ReadRope(config, fields));
  if (!gpt2) fields["pad_token_id"] = PaddingRow(config);
  if (spec.model().llama().has_pad_token_id())
    fields["pad_token_id"] = spec.model().llama().pad_token_id();
  v1::JobSpec described;
  v1::Model& model = *described.mutable_model();
  RETURN_IF_ERROR(ReadMessage({{family, fields}}, model));
  absl::Status error;
  ResolveModel(Section(model, error), described);
  RETURN_IF_ERROR(error);
  model.MergeFrom(spec.model());
  return model;
}

}  // namespace

absl::StatusOr<Json> ReadSettingsFile(const Path& path) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadWholeFile(path, kMaxFileBytes));
  const absl::StatusOr<std::string> text = DecodeText(bytes);
  absl::StatusOr<Json> json = text.ok() ? ParseDocument(*text) : text.status();
  if (!json.ok()) return Prefixed(path.string(), json.status());
  if (!json->is_object())
    return absl::InvalidArgumentError(path.string() + " is not a JSON object.");
  return json;
}

absl::StatusOr<v1::Model> ReadArchitecture(const v1::JobSpec& spec, const Path& folder) {
  const Path path = folder / "config.json";
  ASSIGN_OR_RETURN(const Json config, ReadSettingsFile(path));
  absl::StatusOr<v1::Model> model = ArchitectureOf(spec, config);
  if (!model.ok()) return Prefixed(path.string(), model.status());
  return model;
}

}  // namespace regatta
