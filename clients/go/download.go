package main

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"regatta-go/pb"
)

var elementBytes = map[string]uint64{
	"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "I16": 2, "I8": 1, "U8": 1, "BOOL": 1,
}

var errDamaged = errors.New("the model was damaged on its way. Download it again")

// A modelWriter writes a stream of tensors as a safetensors file, in the order that they come.
type modelWriter struct {
	file *os.File
	// Where each tensor starts in the data, and where the last one ends.
	starts []uint64
	// Where the model ends. Attachments, such as a tokenizer's files, follow it and are left out.
	end     uint64
	written uint64
}

func (w *modelWriter) begin(layout *pb.TensorLayout) error {
	header := map[string]any{"__metadata__": map[string]string{"format": "pt"}}
	w.starts = []uint64{0}
	for i, info := range layout.GetTensors() {
		name, dtype, shape := info.Name, info.Dtype, append([]uint64{}, info.Shape...)
		size := elementBytes[dtype]
		for _, length := range shape {
			size *= length
		}
		w.starts = append(w.starts, w.starts[i]+size)
		if dtype == "U8" && (strings.HasPrefix(name, "pretrained/") || strings.HasPrefix(name, "torchscript/")) {
			continue
		}
		w.end = w.starts[i+1]
		header[name] = map[string]any{"dtype": dtype, "shape": shape, "data_offsets": w.starts[i : i+2]}
	}
	text, err := json.Marshal(header)
	if err != nil {
		return err
	}
	for len(text)%8 != 0 {
		text = append(text, ' ')
	}
	_, err = w.file.Write(append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...))
	return err
}

func (w *modelWriter) add(chunk *pb.TensorChunk) error {
	data := chunk.Data
	if int(chunk.Tensor) >= len(w.starts) || w.starts[chunk.Tensor]+chunk.Offset != w.written ||
		crc32.ChecksumIEEE(data) != chunk.Crc32 {
		return errDamaged
	}
	w.written += uint64(len(data))
	if w.written > w.end {
		return nil
	}
	_, err := w.file.Write(data)
	return err
}

// receive writes the model of a download, and skips its metrics.
func (w *modelWriter) receive(stream pb.CoordinatorService_DownloadClient) error {
	for {
		part, err := stream.Recv()
		if err == io.EOF {
			return nil
		}
		if header := part.GetHeader(); header != nil {
			for _, warning := range header.Warnings {
				fmt.Fprintln(os.Stderr, "warning:", warning)
			}
			err = w.begin(header.Layout)
		} else if chunk := part.GetChunk(); chunk != nil {
			err = w.add(chunk)
		}
		if err != nil {
			return err
		}
	}
}

func (w *modelWriter) finish() error {
	if len(w.starts) == 0 || w.written != w.starts[len(w.starts)-1] {
		return errDamaged
	}
	return errors.Join(w.file.Sync(), w.file.Close())
}

func checkFree(path string) error {
	if _, err := os.Lstat(path); err == nil {
		return fmt.Errorf("%s exists. Remove it, or name another file", path)
	}
	return nil
}

// publish gives a finished file its name. Unlike a rename, a link never replaces a file that has
// appeared meanwhile.
func publish(finished, path string) error {
	if os.Link(finished, path) == nil {
		return nil
	}
	if err := checkFree(path); err != nil {
		return err
	}
	return os.Rename(finished, path) // This file system has no links.
}

// download writes the job's latest model. The file appears whole or not at all.
func download(client pb.CoordinatorServiceClient, jobID, path string) error {
	if err := checkFree(path); err != nil {
		return err
	}
	// A signal ends the call, so that the unfinished file is removed.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	unfinished := filepath.Join(filepath.Dir(path), ".download-"+rand.Text())
	file, err := os.OpenFile(unfinished, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	writer := modelWriter{file: file}
	stream, err := client.Download(ctx, &pb.DownloadRequest{JobId: jobID})
	if err == nil {
		err = writer.receive(stream)
	}
	if ctx.Err() != nil {
		return errors.New("the download was interrupted")
	}
	if err != nil {
		return err
	}
	if err := writer.finish(); err != nil {
		return err
	}
	return publish(unfinished, path)
}
