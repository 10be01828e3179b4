package main

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"regatta-go/pb"
)

// How long watch waits for a coordinator that has gone away, and between its attempts.
const (
	watchPatience = 10 * time.Minute
	watchPause    = 200 * time.Millisecond
)

// submit prints the id of the new job.
func submit(client pb.CoordinatorServiceClient, path string) error {
	job, err := readJob(path)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	stream, err := client.SubmitJob(ctx)
	if err != nil {
		return err
	}
	// If the server has ended the call, its answer says why.
	if err := stream.Send(&pb.SubmitJobRequest{Job: job}); err != nil && err != io.EOF {
		return err
	}
	response, err := stream.CloseAndRecv()
	if err == nil {
		fmt.Println(response.JobId)
	}
	return err
}

// follow hands each of the job's statuses to see, until the job has ended or the call fails.
func follow(client pb.CoordinatorServiceClient, jobID string, see func(*pb.JobStatus)) error {
	stream, err := client.WatchJob(context.Background(), &pb.WatchJobRequest{JobId: jobID})
	for err == nil {
		var response *pb.WatchJobResponse
		if response, err = stream.Recv(); err == nil {
			see(response.Status)
		}
	}
	if err == io.EOF {
		return nil
	}
	return err
}

// watch prints a line for each change until the job has ended, and fails unless it succeeded.
func watch(client pb.CoordinatorServiceClient, jobID string) error {
	var last *pb.JobStatus
	var shown string
	var heard time.Time
	mayRenew := false
	for {
		err := follow(client, jobID, func(job *pb.JobStatus) {
			last, heard, mayRenew = job, time.Now(), true
			if line := describe(job); line != shown {
				shown = line
				fmt.Println(line)
			}
		})
		switch {
		case status.Code(err) == codes.Unauthenticated && mayRenew:
			// The file may hold a newer token than the stream began with.
			mayRenew = false
		case status.Code(err) == codes.Unavailable && time.Since(heard) < watchPatience:
			time.Sleep(watchPause)
		case err == nil && last.GetState() != pb.JobState_JOB_STATE_SUCCEEDED:
			return fmt.Errorf("job %s %s: %s", jobID, stateOf(last), last.GetReason())
		default:
			return err
		}
	}
}

func stateOf(job *pb.JobStatus) string {
	return strings.ToLower(strings.TrimPrefix(job.GetState().String(), "JOB_STATE_"))
}

func describe(job *pb.JobStatus) string {
	line := fmt.Sprintf("%s, round %d of %d", stateOf(job), job.GetRound(), job.GetTotalRounds())
	if job.GetRound() > 0 {
		line += fmt.Sprintf(", loss %.4f", job.GetTrainLoss())
	}
	if waiting := job.GetWaitingFor(); waiting != "" {
		line += ", waiting for " + waiting
	}
	return line
}
