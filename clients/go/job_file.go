package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"

	"regatta-go/pb"
)

func readJob(path string) (*pb.JobSpec, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var document any
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if decoder.Decode(&document) != nil || !json.Valid(text) {
		return nil, fmt.Errorf("%s: %w. It must be plain JSON in UTF-8", path, json.Unmarshal(text, &document))
	}
	job := &pb.JobSpec{}
	if text, err = json.Marshal(inSeconds(document, job.ProtoReflect().Descriptor())); err == nil {
		err = protojson.Unmarshal(text, job)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	model := job.GetModel()
	hasWeights := model.GetInitFrom() != "" && !strings.HasPrefix(model.GetInitFrom(), "job:")
	if hasWeights || model.GetTorchscript() != nil || model.GetScript().GetPath() != "" || model.GetFlower() != nil {
		return nil, errors.New("job.model: this client uploads no files. Use `coordinator submit`")
	}
	return job, nil
}

// inSeconds rewrites durations such as "10m", since Protobuf's JSON takes only seconds.
func inSeconds(value any, message protoreflect.MessageDescriptor) any {
	if text, isText := value.(string); isText && message.FullName() == "google.protobuf.Duration" {
		if duration, err := time.ParseDuration(text); err == nil {
			return fmt.Sprintf("%.9fs", duration.Seconds())
		}
	}
	object, _ := value.(map[string]any)
	for i := 0; i < message.Fields().Len(); i++ {
		field := message.Fields().Get(i)
		for _, key := range []string{string(field.Name()), field.JSONName()} {
			if inner, given := object[key]; given && field.Message() != nil && !field.IsMap() {
				object[key] = inSeconds(inner, field.Message())
			}
		}
	}
	return value
}
