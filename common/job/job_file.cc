#include "common/job/job_file.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/resolve.h"
#include "common/json/read_message.h"
#include "google/protobuf/descriptor.h"
#include "protos/request_limits.h"

namespace regatta {
namespace {

using google::protobuf::FieldDescriptor;

// Makes `object` hold `field` under its snake-case name and none of the alternatives to it, so
// that setting optimizer.sgd.lr replaces the file's optimizer.adam.
Json& Select(Json& object, const FieldDescriptor& field) {
  if (!object.is_object()) object = Json::object();
  if (const auto* choice = field.real_containing_oneof()) {
    for (int i = 0; i < choice->field_count(); ++i) {
      if (choice->field(i) == &field) continue;
      object.erase(std::string(choice->field(i)->name()));
      object.erase(std::string(choice->field(i)->json_name()));
    }
  }
  const std::string name(field.name());
  const std::string camel(field.json_name());
  if (camel != name && object.contains(camel)) {
    Json moved = std::move(object[camel]);
    object.erase(camel);
    object[name] = std::move(moved);
  }
  return object[name];
}

// On a command line, text needs no quotes.
absl::StatusOr<Json> ParseValue(std::string_view text, bool is_text) {
  absl::StatusOr<Json> parsed = ParseDocument(text);
  if (!is_text && (text.starts_with('{') || text.starts_with('['))) return parsed;
  if (parsed.ok() && (!is_text || parsed->is_string() || parsed->is_null())) return parsed;
  return Json(text);
}

absl::Status ApplyOverride(std::string_view setting, Json& job) {
  const size_t equals = setting.find('=');
  if (equals == std::string_view::npos) {
    return absl::InvalidArgumentError("write path.to.field=value.");
  }
  RETURN_IF_ERROR(DecodeText(setting).status());
  const std::string_view text = setting.substr(equals + 1);
  std::string_view rest = setting.substr(0, equals);
  const google::protobuf::Descriptor* type = v1::JobSpec::descriptor();
  Json* target = &job;
  std::string path;
  bool is_text = false;
  while (true) {
    const std::pair<std::string_view, std::string_view> parts =
        absl::StrSplit(rest, absl::MaxSplits('.', 1));
    rest = parts.second;
    ASSIGN_OR_RETURN(const FieldDescriptor* field, FindField(*type, parts.first, path));
    target = &Select(*target, *field);
    path = JoinPath(path, field->name());
    is_text = field->cpp_type() == FieldDescriptor::CPPTYPE_STRING && !field->is_repeated();
    if (rest.empty()) break;
    if (field->is_map()) {
      if (!target->is_object()) *target = Json::object();
      target = &(*target)[std::string(rest)];
      is_text = field->message_type()->map_value()->cpp_type() == FieldDescriptor::CPPTYPE_STRING;
      break;
    }
    type = field->message_type();
    if (type == nullptr) return absl::InvalidArgumentError(path + " has no fields. Set it whole.");
    if (type->well_known_type() != google::protobuf::Descriptor::WELLKNOWNTYPE_STRUCT) continue;
    for (const std::string_view key : absl::StrSplit(rest, '.')) {
      if (!target->is_object() && !target->is_null())
        return absl::InvalidArgumentError(path + " is no object. Set it whole.");
      target = &(*target)[std::string(key)];
      path = JoinPath(path, key);
    }
    if (text == "True" || text == "False" || text == "None")
      return absl::InvalidArgumentError(
          "that would be text. Write true, false or null, or quote it.");
    break;
  }
  ASSIGN_OR_RETURN(*target, ParseValue(text, is_text));
  return absl::OkStatus();
}

// A Struct does not tell 1.0 from 1, but Python does. So this lists the whole numbers that were
// written as floats.
void NoteFloats(const Json& config, v1::Model::Script& script) {
  const Json flat = config.flatten();
  for (const auto& [pointer, value] : flat.items()) {
    if (value.is_number_float() && std::trunc(value.get<double>()) == value.get<double>())
      script.add_floats(pointer);
  }
}

}  // namespace

absl::StatusOr<v1::JobSpec> ParseJob(std::string_view bytes,
                                     const std::vector<std::string>& overrides,
                                     const AdjustJob& adjust) {
  ASSIGN_OR_RETURN(const std::string text, DecodeText(bytes));
  if (absl::StripAsciiWhitespace(text).empty()) {
    return absl::InvalidArgumentError("the file is empty. See examples/quickstart.json.");
  }
  ASSIGN_OR_RETURN(Json json, ParseDocument(text));
  for (const std::string& setting : overrides) {
    RETURN_IF_ERROR(Prefixed("--set " + Printable(setting, 200), ApplyOverride(setting, json)));
  }
  v1::JobSpec job;
  RETURN_IF_ERROR(ReadMessage(json, job));
  if (job.model().script().has_config())
    NoteFloats(json["model"]["script"]["config"], *job.mutable_model()->mutable_script());
  if (adjust) RETURN_IF_ERROR(adjust(job));
  RETURN_IF_ERROR(ResolveJob(job));
  return job;
}

absl::StatusOr<v1::JobSpec> LoadJobFile(const Path& path, const std::vector<std::string>& overrides,
                                        const AdjustJob& adjust) {
  const absl::StatusOr<std::string> bytes = ReadWholeFile(path, kMaxJobBytes);
  if (!bytes.ok()) return absl::InvalidArgumentError(bytes.status().message());
  absl::StatusOr<v1::JobSpec> job = ParseJob(*bytes, overrides, adjust);
  if (!job.ok()) return Prefixed(path.string(), job.status());
  return job;
}

}  // namespace regatta
