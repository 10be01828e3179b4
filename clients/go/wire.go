package main

import (
	"encoding/binary"
	"errors"
	"math"
)

// Protobuf's wire types.
const (
	wireVarint  = 0
	wireFixed64 = 1
	wireBytes   = 2
	wireFixed32 = 5
)

var errMalformed = errors.New("the server sent a malformed message")

func appendTag(out []byte, field, kind uint64) []byte {
	return binary.AppendUvarint(out, field<<3|kind)
}

func appendVarint(out []byte, field, value uint64) []byte {
	return binary.AppendUvarint(appendTag(out, field, wireVarint), value)
}

func appendDouble(out []byte, field uint64, value float64) []byte {
	return binary.LittleEndian.AppendUint64(appendTag(out, field, wireFixed64), math.Float64bits(value))
}

func appendBytes[T string | []byte](out []byte, field uint64, value T) []byte {
	out = binary.AppendUvarint(appendTag(out, field, wireBytes), uint64(len(value)))
	return append(out, value...)
}

// A value is one occurrence of a field: a number, or bytes.
type value struct {
	number uint64
	bytes  []byte
}

// A message holds the occurrences of each field, by its number.
type message map[uint64][]value

// parse panics with errMalformed, which main reports. That spares every nested read a check.
func parse(data []byte) message {
	fields := message{}
	take := func(size uint64) []byte {
		if size > uint64(len(data)) {
			panic(errMalformed)
		}
		taken := data[:size]
		data = data[size:]
		return taken
	}
	for len(data) > 0 {
		var v value
		tag := takeVarint(&data)
		switch tag & 7 {
		case wireVarint:
			v.number = takeVarint(&data)
		case wireFixed64:
			v.number = binary.LittleEndian.Uint64(take(8))
		case wireFixed32:
			v.number = uint64(binary.LittleEndian.Uint32(take(4)))
		case wireBytes:
			v.bytes = take(takeVarint(&data))
		default:
			panic(errMalformed)
		}
		fields[tag>>3] = append(fields[tag>>3], v)
	}
	return fields
}

func takeVarint(data *[]byte) uint64 {
	number, size := binary.Uvarint(*data)
	if size <= 0 {
		panic(errMalformed)
	}
	*data = (*data)[size:]
	return number
}

func (m message) last(field uint64) value {
	if values := m[field]; len(values) > 0 {
		return values[len(values)-1]
	}
	return value{}
}

func (m message) has(field uint64) bool       { return len(m[field]) > 0 }
func (m message) number(field uint64) uint64  { return m.last(field).number }
func (m message) double(field uint64) float64 { return math.Float64frombits(m.number(field)) }
func (m message) text(field uint64) string    { return string(m.last(field).bytes) }
func (m message) child(field uint64) message  { return parse(m.last(field).bytes) }

func (m message) children(field uint64) []message {
	var all []message
	for _, v := range m[field] {
		all = append(all, parse(v.bytes))
	}
	return all
}

// packed gives a repeated field of whole numbers.
func (m message) packed(field uint64) []uint64 {
	numbers := []uint64{}
	for _, v := range m[field] {
		for len(v.bytes) > 0 {
			numbers = append(numbers, takeVarint(&v.bytes))
		}
	}
	return numbers
}
