package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Of google.protobuf.FieldDescriptorProto.
const (
	labelRepeated = 3
	typeDouble    = 1
	typeUint64    = 4
	typeInt32     = 5
	typeBool      = 8
	typeString    = 9
	typeMessage   = 11
	typeUint32    = 13
)

// A schema holds DescriptorProtos by their full names. It comes from the coordinator, so this
// client knows every field of a job that the coordinator does.
type schema map[string]message

func fetchSchema(c *connection, symbol string) (schema, error) {
	const fileContainingSymbol, fileDescriptorResponse = 4, 4
	response, err := c.call("grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
		appendBytes(nil, fileContainingSymbol, symbol))
	if err != nil {
		return nil, err
	}
	types := schema{}
	for _, file := range response.child(fileDescriptorResponse).children(1) {
		types.add("."+file.text(2), file.children(4)) // package, message_type
	}
	if types["."+symbol] == nil {
		return nil, fmt.Errorf("the server at %s is no coordinator: it has no %s", c.address, symbol)
	}
	return types, nil
}

func (s schema) add(scope string, descriptors []message) {
	for _, descriptor := range descriptors {
		name := scope + "." + descriptor.text(1)
		s[name] = descriptor
		s.add(name, descriptor.children(3)) // nested_type
	}
}

// encode turns JSON, decoded with UseNumber, into a message. path is its place, for errors.
func (s schema) encode(name string, given any, path string) (out []byte, err error) {
	switch name {
	case ".google.protobuf.Duration":
		text, _ := given.(string)
		duration, err := time.ParseDuration(text)
		if err != nil {
			return nil, fmt.Errorf(`%s: must be a duration, such as "30s"`, path)
		}
		out = appendVarint(out, 1, uint64(duration/time.Second))
		return appendVarint(out, 2, uint64(duration%time.Second)), nil
	case ".google.protobuf.ListValue":
		given = map[string]any{"values": given}
	case ".google.protobuf.Value":
		if _, isText := given.(string); isText {
			given = map[string]any{"string_value": given}
		} else if _, isList := given.([]any); isList {
			given = map[string]any{"list_value": given}
		} else {
			given = map[string]any{"number_value": given}
		}
	}
	object, ok := given.(map[string]any)
	if !ok {
		return nil, fmt.Errorf("%s: must be an object", path)
	}
	fields := s[name].children(2)
	chosen := map[uint64]string{}
	for _, key := range slices.Sorted(maps.Keys(object)) {
		at := slices.IndexFunc(fields, func(field message) bool {
			return key == field.text(1) || key == camelCase(field.text(1))
		})
		if at < 0 {
			return nil, fmt.Errorf("%s.%s: there is no such field", path, key)
		}
		if object[key] == nil {
			continue
		}
		if oneof := fields[at].number(9); fields[at].has(9) {
			if other, taken := chosen[oneof]; taken {
				return nil, fmt.Errorf("%s: %q and %q exclude each other. Keep one", path, other, key)
			}
			chosen[oneof] = key
		}
		if out, err = s.appendField(out, fields[at], object[key], path+"."+key); err != nil {
			return nil, err
		}
	}
	return out, nil
}

func (s schema) appendField(out []byte, field message, given any, path string) (_ []byte, err error) {
	if field.number(4) != labelRepeated {
		return s.appendValue(out, field, given, path)
	}
	items, ok := given.([]any)
	if object, isObject := given.(map[string]any); isObject && s[field.text(6)].child(7).number(7) != 0 {
		ok = true // Its type has the option map_entry.
		for key, item := range object {
			items = append(items, map[string]any{"key": key, "value": item})
		}
	}
	if !ok {
		return nil, fmt.Errorf("%s: must be a list", path)
	}
	for _, item := range items {
		if out, err = s.appendValue(out, field, item, path); err != nil {
			return nil, err
		}
	}
	return out, nil
}

func (s schema) appendValue(out []byte, field message, given any, path string) ([]byte, error) {
	number := field.number(3)
	text, isText := given.(string)
	digits, _ := given.(json.Number)
	wanted := "a whole number within its limits"
	switch kind := field.number(5); kind {
	case typeMessage:
		inner, err := s.encode(field.text(6), given, path)
		return appendBytes(out, number, inner), err
	case typeString:
		if wanted = "a string"; isText {
			return appendBytes(out, number, text), nil
		}
	case typeBool:
		if wanted = "true or false"; given == true {
			return appendVarint(out, number, 1), nil
		} else if given == false {
			return appendVarint(out, number, 0), nil
		}
	case typeDouble:
		wanted = "a number"
		if parsed, err := digits.Float64(); err == nil {
			return appendDouble(out, number, parsed), nil
		}
	case typeInt32:
		if parsed, err := strconv.ParseInt(string(digits)+text, 10, 32); err == nil {
			return appendVarint(out, number, uint64(parsed)), nil
		}
	case typeUint32, typeUint64:
		parsed, err := strconv.ParseUint(string(digits)+text, 10, 64)
		if err == nil && (kind == typeUint64 || parsed>>32 == 0) {
			return appendVarint(out, number, parsed), nil
		}
	default:
		return nil, fmt.Errorf("%s: this client cannot send it. Use `coordinator submit`", path)
	}
	return nil, fmt.Errorf("%s: must be %s", path, wanted)
}

func camelCase(name string) string {
	words := strings.Split(name, "_")
	for i, word := range words {
		if i > 0 && word != "" {
			words[i] = strings.ToUpper(word[:1]) + word[1:]
		}
	}
	return strings.Join(words, "")
}
