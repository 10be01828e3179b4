#include "common/json/print_message.h"

#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "common/json/document.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/struct.pb.h"
#include "google/protobuf/util/time_util.h"

namespace regatta {
namespace {

using google::protobuf::DynamicCastMessage;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;
using google::protobuf::util::TimeUtil;

Json ObjectOf(const Message& message, JsonStyle style);

std::string EnumName(const google::protobuf::EnumValueDescriptor& value) {
  // Every enum starts with PREFIX_UNSPECIFIED.
  const size_t prefix = value.type()->value(0)->name().rfind('_') + 1;
  return absl::AsciiStrToLower(value.name().substr(std::min(prefix, value.name().size())));
}

// The field's value, or its element `index` if it is repeated.
Json ValueOf(const Message& message, const FieldDescriptor* field, int index, JsonStyle style) {
  const Reflection& access = *message.GetReflection();
  const auto get = [&](auto single, auto repeated) {
    return field->is_repeated() ? (access.*repeated)(message, field, index)
                                : (access.*single)(message, field);
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return get(&Reflection::GetInt32, &Reflection::GetRepeatedInt32);
    case FieldDescriptor::CPPTYPE_INT64:
      return get(&Reflection::GetInt64, &Reflection::GetRepeatedInt64);
    case FieldDescriptor::CPPTYPE_UINT32:
      return get(&Reflection::GetUInt32, &Reflection::GetRepeatedUInt32);
    case FieldDescriptor::CPPTYPE_UINT64:
      return get(&Reflection::GetUInt64, &Reflection::GetRepeatedUInt64);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return get(&Reflection::GetDouble, &Reflection::GetRepeatedDouble);
    case FieldDescriptor::CPPTYPE_FLOAT:
      return get(&Reflection::GetFloat, &Reflection::GetRepeatedFloat);
    case FieldDescriptor::CPPTYPE_BOOL:
      return get(&Reflection::GetBool, &Reflection::GetRepeatedBool);
    case FieldDescriptor::CPPTYPE_STRING:
      return get(&Reflection::GetString, &Reflection::GetRepeatedString);
    case FieldDescriptor::CPPTYPE_ENUM:
      return EnumName(*get(&Reflection::GetEnum, &Reflection::GetRepeatedEnum));
    case FieldDescriptor::CPPTYPE_MESSAGE:
      break;
  }
  return ObjectOf(field->is_repeated() ? access.GetRepeatedMessage(message, field, index)
                                       : access.GetMessage(message, field),
                  style);
}

Json CollectionOf(const Message& message, const FieldDescriptor* field, JsonStyle style) {
  const int size = message.GetReflection()->FieldSize(message, field);
  Json list = Json::array();
  for (int i = 0; i < size; ++i) list.push_back(ValueOf(message, field, i, style));
  if (!field->is_map()) return list;
  std::map<std::string, Json> sorted;
  for (Json& entry : list) sorted[entry.value("key", "")] = entry["value"];
  return sorted;
}

Json JsonOfStruct(const google::protobuf::Struct& object);

Json JsonOfValue(const google::protobuf::Value& value) {
  if (value.has_struct_value()) return JsonOfStruct(value.struct_value());
  if (value.has_string_value()) return value.string_value();
  if (value.has_bool_value()) return value.bool_value();
  if (value.has_number_value()) {
    // A Struct has only real numbers, but whoever wrote 128 expects no 128.0.
    const double number = value.number_value();
    const bool whole = number == std::floor(number) && std::abs(number) < 0x1p53;
    return whole ? Json(static_cast<int64_t>(number)) : Json(number);
  }
  if (!value.has_list_value()) return nullptr;
  Json list = Json::array();
  for (const auto& element : value.list_value().values()) list.push_back(JsonOfValue(element));
  return list;
}

Json JsonOfStruct(const google::protobuf::Struct& object) {
  std::map<std::string, Json> sorted;
  for (const auto& [key, value] : object.fields()) sorted[key] = JsonOfValue(value);
  return sorted;
}

Json ObjectOf(const Message& message, JsonStyle style) {
  if (const auto* duration = DynamicCastMessage<google::protobuf::Duration>(&message)) {
    return TimeUtil::ToString(*duration);
  }
  if (const auto* time = DynamicCastMessage<google::protobuf::Timestamp>(&message)) {
    return TimeUtil::ToString(*time);
  }
  if (const auto* object = DynamicCastMessage<google::protobuf::Struct>(&message))
    return JsonOfStruct(*object);
  if (const auto* value = DynamicCastMessage<google::protobuf::Value>(&message))
    return JsonOfValue(*value);
  if (const auto* row = DynamicCastMessage<google::protobuf::ListValue>(&message)) {
    Json list = Json::array();
    for (const google::protobuf::Value& value : row->values()) {
      list.push_back(value.has_string_value() ? Json(value.string_value())
                                              : Json(value.number_value()));
    }
    return list;
  }
  const Reflection& access = *message.GetReflection();
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  const bool all = style != JsonStyle::kSettings || type.map_key() != nullptr;
  Json object = Json::object();
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor* field = type.field(i);
    const bool set = field->is_repeated() ? access.FieldSize(message, field) > 0
                                          : access.HasField(message, field);
    if (!set && !all) continue;
    Json& value = object[std::string(field->name())];
    if (field->is_repeated()) {
      value = CollectionOf(message, field, style);
    } else if (set || !field->has_presence()) {
      value = ValueOf(message, field, 0, style);
    }
  }
  return object;
}

}  // namespace

Json JsonOf(const Message& message, JsonStyle style) { return ObjectOf(message, style); }

std::string PrintMessage(const Message& message, JsonStyle style) {
  const int indent = style == JsonStyle::kReportLine ? -1 : 2;
  return PrintDocument(ObjectOf(message, style), indent) + "\n";
}

}  // namespace regatta
