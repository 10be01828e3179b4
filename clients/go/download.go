package main

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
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

// begin takes a TensorLayout.
func (w *modelWriter) begin(layout message) error {
	header := map[string]any{"__metadata__": map[string]string{"format": "pt"}}
	w.starts = []uint64{0}
	for i, info := range layout.children(1) {
		name, dtype, shape := info.text(1), info.text(2), info.packed(3)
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

// add takes a TensorChunk.
func (w *modelWriter) add(chunk message) error {
	tensor, offset, data, checksum := chunk.number(1), chunk.number(2), chunk.last(3).bytes, chunk.number(4)
	if tensor >= uint64(len(w.starts)) || w.starts[tensor]+offset != w.written ||
		uint64(crc32.ChecksumIEEE(data)) != checksum {
		return errDamaged
	}
	w.written += uint64(len(data))
	if w.written > w.end {
		return nil
	}
	_, err := w.file.Write(data)
	return err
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
func download(c *connection, jobID, path string) error {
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
	err = c.stream(ctx, coordinatorService+"Download", appendBytes(nil, 1, jobID), func(part message) error {
		const header, chunk = 1, 3 // Of DownloadResponse.
		const layout, warnings = 3, 6
		switch {
		case part.has(header):
			for _, warning := range part.child(header)[warnings] {
				fmt.Fprintf(os.Stderr, "warning: %s\n", warning.bytes)
			}
			return writer.begin(part.child(header).child(layout))
		case part.has(chunk):
			return writer.add(part.child(chunk))
		}
		return nil
	})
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
