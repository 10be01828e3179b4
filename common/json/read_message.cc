#include "common/json/read_message.h"

#include <cmath>
#include <set>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/struct.pb.h"

namespace regatta {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

absl::Status Problem(std::string_view path, std::string_view text) {
  const absl::Status status = absl::InvalidArgumentError(text);
  return path.empty() ? status : Prefixed(path, status);
}

absl::Status Expected(std::string_view path, std::string_view wanted, const Json& got) {
  const std::string shown = PrintDocument(got);
  return Problem(path, absl::StrCat("expected ", wanted, ", but got ", Printable(shown, 60), "."));
}

std::vector<std::string> FieldNames(const Descriptor& type) {
  std::vector<std::string> names;
  names.reserve(type.field_count());
  for (int i = 0; i < type.field_count(); ++i) names.emplace_back(type.field(i)->name());
  return names;
}

// For a key at the wrong level: adds the paths below `type` of the fields that it may mean.
void FindBelow(const Descriptor& type, std::string_view key, std::string_view path,
               std::vector<std::string>& found) {
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor& field = *type.field(i);
    const std::string own = JoinPath(path, field.name());
    if (field.name() == key || field.name() == absl::StrCat("local_", key)) found.push_back(own);
    if (field.message_type() != nullptr && !field.is_map() &&
        field.message_type()->well_known_type() == Descriptor::WELLKNOWNTYPE_UNSPECIFIED) {
      FindBelow(*field.message_type(), key, own, found);
    }
  }
}

// Proto3 JSON allows numbers in quotes.
absl::StatusOr<double> ReadReal(const Json& json, std::string_view path) {
  double value = NAN;
  if (json.is_number()) value = json.get<double>();
  if (json.is_string() && !absl::SimpleAtod(json.get<std::string>(), &value)) value = NAN;
  if (!std::isfinite(value)) return Expected(path, "a number such as 0.5", json);
  return value;
}

template <typename T>
absl::StatusOr<T> ReadWhole(const Json& json, std::string_view path) {
  std::string digits = json.is_string() ? json.get<std::string>() : "";
  if (json.is_number_integer()) digits = json.dump();
  if (json.is_number_float()) {
    const auto real = json.get<double>();
    if (real == std::floor(real) && std::abs(real) < 0x1p53) {
      digits = absl::StrCat(static_cast<int64_t>(real));
    }
  }
  T value{};
  if (absl::SimpleAtoi(digits, &value)) return value;
  if (digits.size() > 9 && !digits.starts_with('-'))
    return Expected(path, "a smaller whole number", json);
  return Expected(
      path, std::is_signed_v<T> ? "a whole number" : "a whole number that is not negative", json);
}

absl::Status ReadDuration(const Json& json, std::string_view path, Message& message) {
  absl::Duration duration;
  if (!json.is_string() || !absl::ParseDuration(json.get<std::string>(), &duration) ||
      absl::AbsDuration(duration) == absl::InfiniteDuration()) {
    return Expected(path, R"(a duration with a unit, such as "30s" or "10m")", json);
  }
  message.CopyFrom(ToProto(duration));
  return absl::OkStatus();
}

absl::Status ReadRow(const Json& json, std::string_view path, google::protobuf::ListValue& row) {
  if (!json.is_array()) return Expected(path, "a list in square brackets", json);
  for (const Json& element : json) {
    if (element.is_string()) {
      row.add_values()->set_string_value(element.get<std::string>());
      continue;
    }
    ASSIGN_OR_RETURN(const double value, ReadReal(element, path));
    row.add_values()->set_number_value(value);
  }
  return absl::OkStatus();
}

// Columns and classes are often numbers, and their quotes may be left out.
absl::StatusOr<std::string> ReadText(const Json& json, std::string_view path,
                                     const FieldDescriptor& field) {
  static const std::set<std::string_view> kNames = {"label", "features", "ignore", "columns",
                                                    "classes"};
  if (json.is_string()) return json.get<std::string>();
  const bool name =
      kNames.contains(field.name()) || field.containing_type()->name() == "LabelMapEntry";
  if (name && json.is_number()) return json.dump();
  return Expected(path, "text in double quotes", json);
}

absl::Status ReadStruct(const Json& json, std::string_view path, google::protobuf::Struct& object);

absl::Status ReadAnyValue(const Json& json, std::string_view path, google::protobuf::Value& value) {
  if (json.is_object()) return ReadStruct(json, path, *value.mutable_struct_value());
  if (json.is_array()) {
    google::protobuf::ListValue& list = *value.mutable_list_value();
    for (const Json& element : json)
      RETURN_IF_ERROR(ReadAnyValue(element, path, *list.add_values()));
  } else if (json.is_string()) {
    value.set_string_value(json.get<std::string>());
  } else if (json.is_boolean()) {
    value.set_bool_value(json.get<bool>());
  } else if (json.is_number()) {
    if (json.is_number_integer() && std::abs(json.get<double>()) >= 0x1p53)
      return Problem(path, "a whole number of 2^53 or more would be rounded. Put it in quotes.");
    value.set_number_value(json.get<double>());
  } else {
    value.set_null_value(google::protobuf::NULL_VALUE);
  }
  return absl::OkStatus();
}

absl::Status ReadStruct(const Json& json, std::string_view path, google::protobuf::Struct& object) {
  if (!json.is_object()) return Expected(path, R"(an object such as {"key": "value"})", json);
  for (const auto& [key, value] : json.items())
    RETURN_IF_ERROR(ReadAnyValue(value, JoinPath(path, key), (*object.mutable_fields())[key]));
  return absl::OkStatus();
}

absl::Status ReadObject(const Json& json, std::string_view path, Message& message);

// Sets the field, or appends to it if it is repeated.
absl::Status ReadValue(const Json& json, std::string_view path, const FieldDescriptor* field,
                       Message& message) {
  const Reflection& access = *message.GetReflection();
  const auto store = [&](auto value, auto set, auto add) {
    if (value.ok()) (access.*(field->is_repeated() ? add : set))(&message, field, *value);
    return value.status();
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return store(ReadReal(json, path), &Reflection::SetDouble, &Reflection::AddDouble);
    case FieldDescriptor::CPPTYPE_INT32:
      return store(ReadWhole<int32_t>(json, path), &Reflection::SetInt32, &Reflection::AddInt32);
    case FieldDescriptor::CPPTYPE_UINT32:
      return store(ReadWhole<uint32_t>(json, path), &Reflection::SetUInt32, &Reflection::AddUInt32);
    case FieldDescriptor::CPPTYPE_UINT64:
      return store(ReadWhole<uint64_t>(json, path), &Reflection::SetUInt64, &Reflection::AddUInt64);
    case FieldDescriptor::CPPTYPE_BOOL:
      if (!json.is_boolean()) return Expected(path, "true or false, without quotes", json);
      return store(absl::StatusOr<bool>(json.get<bool>()), &Reflection::SetBool,
                   &Reflection::AddBool);
    case FieldDescriptor::CPPTYPE_STRING: {
      ASSIGN_OR_RETURN(std::string text, ReadText(json, path, *field));
      if (field->is_repeated()) {
        access.AddString(&message, field, std::move(text));
      } else {
        access.SetString(&message, field, std::move(text));
      }
      return absl::OkStatus();
    }
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return ReadObject(json, path,
                        field->is_repeated() ? *access.AddMessage(&message, field)
                                             : *access.MutableMessage(&message, field));
    default:
      return absl::InternalError(absl::StrCat(path, " has a type that cannot be read from JSON."));
  }
}

absl::Status ReadField(const Json& json, std::string_view path, const FieldDescriptor* field,
                       Message& message) {
  if (field->is_map()) {
    if (!json.is_object()) return Expected(path, R"(an object such as {"key": "value"})", json);
    for (const auto& [key, value] : json.items()) {
      Message& entry = *message.GetReflection()->AddMessage(&message, field);
      const std::string entry_path = JoinPath(path, key);
      RETURN_IF_ERROR(ReadValue(key, entry_path, field->message_type()->map_key(), entry));
      RETURN_IF_ERROR(ReadValue(value, entry_path, field->message_type()->map_value(), entry));
    }
    return absl::OkStatus();
  }
  if (!field->is_repeated()) return ReadValue(json, path, field, message);
  if (!json.is_array()) return Expected(path, "a list in square brackets", json);
  for (size_t i = 0; i < json.size(); ++i) {
    RETURN_IF_ERROR(ReadValue(json[i], absl::StrCat(path, "[", i, "]"), field, message));
  }
  return absl::OkStatus();
}

// An object of `type` to show someone who wrote `got` instead.
std::string ExampleOf(const Descriptor& type, const Json& got) {
  if (type.field_count() == 0) return "{}";
  const std::vector<std::string> names = FieldNames(type);
  const std::string name = got.is_string() ? Nearest(got.get<std::string>(), names) : names[0];
  const bool nested = type.FindFieldByName(name)->message_type() != nullptr;
  return absl::StrCat("an object such as {\"", name, "\": ", nested ? "{}" : "...", "}");
}

absl::Status ReadObject(const Json& json, std::string_view path, Message& message) {
  const Descriptor& type = *message.GetDescriptor();
  if (type.well_known_type() == Descriptor::WELLKNOWNTYPE_DURATION) {
    return ReadDuration(json, path, message);
  }
  if (auto* row = google::protobuf::DynamicCastMessage<google::protobuf::ListValue>(&message)) {
    return ReadRow(json, path, *row);
  }
  if (auto* object = google::protobuf::DynamicCastMessage<google::protobuf::Struct>(&message)) {
    return ReadStruct(json, path, *object);
  }
  if (auto* value = google::protobuf::DynamicCastMessage<google::protobuf::Value>(&message)) {
    return ReadAnyValue(json, path, *value);
  }
  if (!json.is_object()) return Expected(path, ExampleOf(type, json), json);
  std::set<int> seen;
  for (const auto& [key, value] : json.items()) {
    ASSIGN_OR_RETURN(const FieldDescriptor* field, FindField(type, key, path));
    const std::string field_path = JoinPath(path, field->name());
    if (!seen.insert(field->number()).second) {
      return Problem(field_path, "this key appears twice, in two spellings. Keep one of them.");
    }
    if (value.is_null()) continue;
    const auto* choice = field->real_containing_oneof();
    if (choice != nullptr && message.GetReflection()->HasOneof(message, choice)) {
      const FieldDescriptor* other =
          message.GetReflection()->GetOneofFieldDescriptor(message, choice);
      return Problem(path, absl::StrCat("\"", other->name(), "\" and \"", field->name(),
                                        "\" exclude each other. Keep one of them."));
    }
    RETURN_IF_ERROR(ReadField(value, field_path, field, message));
  }
  return absl::OkStatus();
}

}  // namespace

std::string JoinPath(std::string_view path, std::string_view key) {
  return absl::StrCat(path, path.empty() ? "" : ".", Printable(key, 80));
}

absl::StatusOr<const FieldDescriptor*> FindField(const Descriptor& type, std::string_view key,
                                                 std::string_view path) {
  if (const FieldDescriptor* field = type.FindFieldByName(key)) return field;
  if (const FieldDescriptor* field = type.FindFieldByCamelcaseName(key)) return field;
  std::string advice = "Nothing can be set here: write {}.";
  std::vector<std::string> below;
  FindBelow(type, key, path, below);
  if (!below.empty()) {
    advice = absl::StrCat("Did you mean ", absl::StrJoin(below, " or "), "?");
  } else if (type.field_count() > 0) {
    advice = SuggestChoice(key, FieldNames(type));
  }
  return Problem(JoinPath(path, key), absl::StrCat("unknown key. ", advice));
}

absl::Status ReadMessage(const Json& json, Message& message) {
  return ReadObject(json, "", message);
}

}  // namespace regatta
