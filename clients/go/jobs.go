package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"
)

// The fields of JobStatus that watch shows.
const (
	statusState       = 3
	statusReason      = 4
	statusWaitingFor  = 5
	statusRound       = 6
	statusTotalRounds = 7
	statusTrainLoss   = 13
)

// How long watch waits for a coordinator that has gone away, and between its attempts.
const (
	watchPatience = 10 * time.Minute
	firstPause    = 100 * time.Millisecond
	longestPause  = time.Second
)

var stateNames = map[uint64]string{1: "queued", 2: "running", 3: "paused", 4: "succeeded", 5: "failed", 6: "cancelled"}

// submit prints the id of the new job.
func submit(c *connection, path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var job any
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if decoder.Decode(&job) != nil || !json.Valid(text) {
		return fmt.Errorf("%s: %w. It must be plain JSON in UTF-8", path, json.Unmarshal(text, &job))
	}
	types, err := fetchSchema(c, "regatta.v1.JobSpec")
	if err != nil {
		return err
	}
	spec, err := types.encode(".regatta.v1.JobSpec", job, "job")
	if err != nil {
		return err
	}
	const model, torchScript, initFrom = 4, 7, 20
	if given := parse(spec).child(model); given.has(initFrom) || given.has(torchScript) {
		return errors.New("job.model: this client uploads no files. Use `coordinator submit`")
	}
	response, err := c.call(coordinatorService+"SubmitJob", appendBytes(nil, 1, spec))
	if err == nil {
		fmt.Println(response.text(1))
	}
	return err
}

// watch prints a line for each change until the job has ended, and fails unless it succeeded.
func watch(c *connection, jobID string) error {
	var status message
	var shown string
	var heard time.Time
	mayRenew, pause := false, firstPause
	for {
		err := c.stream(context.Background(), coordinatorService+"WatchJob", appendBytes(nil, 1, jobID), func(response message) error {
			status, heard, mayRenew, pause = response.child(1), time.Now(), true, firstPause
			if line := describe(status); line != shown {
				shown = line
				fmt.Println(line)
			}
			return nil
		})
		// The file may hold a newer token than the stream began with.
		if errors.Is(err, errUnauthenticated) && mayRenew {
			mayRenew = false
			continue
		}
		if errors.Is(err, errUnreachable) && time.Since(heard) < watchPatience {
			time.Sleep(pause)
			pause = min(2*pause, longestPause)
			continue
		}
		if state := stateNames[status.number(statusState)]; err == nil && state != "succeeded" {
			return fmt.Errorf("job %s %s: %s", jobID, state, status.text(statusReason))
		}
		return err
	}
}

func describe(status message) string {
	line := fmt.Sprintf("%s, round %d of %d", stateNames[status.number(statusState)],
		status.number(statusRound), status.number(statusTotalRounds))
	if status.number(statusRound) > 0 {
		line += fmt.Sprintf(", loss %.4f", status.double(statusTrainLoss))
	}
	if waiting := status.text(statusWaitingFor); waiting != "" {
		line += ", waiting for " + waiting
	}
	return line
}
