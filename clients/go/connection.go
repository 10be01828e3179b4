package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	transport "google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"regatta-go/pb"
)

const (
	callTimeout     = 30 * time.Second
	maxMessageBytes = 40 << 20
)

// dial connects to the coordinator. The connection notices a silent peer within 20 s, unless it is
// for tensors: behind a slow relay, the answer to a ping waits for all the tensors sent before it.
func dial(address string, identity *credentials, tensors bool) (pb.CoordinatorServiceClient, error) {
	pings := keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 10 * time.Second}
	if tensors {
		pings.Timeout = 10 * time.Minute
	}
	pauses := backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 2, MaxDelay: time.Second}
	options := []grpc.DialOption{
		grpc.WithKeepaliveParams(pings),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: pauses, MinConnectTimeout: 5 * time.Second}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageBytes)),
	}
	if identity.tls == nil {
		options = append(options, grpc.WithInsecure())
	} else {
		options = append(options, grpc.WithTransportCredentials(transport.NewTLS(identity.tls)),
			grpc.WithPerRPCCredentials(identity))
	}
	if err := chooseProxy(address); err != nil {
		return nil, err
	}
	connection, err := grpc.Dial(address, options...)
	return pb.NewCoordinatorServiceClient(connection), err
}

// GetRequestMetadata gives each call the token.
func (c *credentials) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	if token := c.currentToken(); token != "" {
		return map[string]string{"authorization": "Bearer " + token}, nil
	}
	return nil, nil
}

func (c *credentials) RequireTransportSecurity() bool { return true }

// explainFailure puts a failed call into words, with the remedy.
func explainFailure(err error, address string, identity *credentials) error {
	failure, isCall := status.FromError(err)
	switch {
	case !isCall:
		return err
	case failure.Code() == codes.Unauthenticated:
		return fmt.Errorf("the coordinator refuses this client: %s", failure.Message())
	case failure.Code() != codes.Unavailable:
		return errors.New(failure.Message())
	}
	if variable := proxyVariable(address); variable != "" {
		return fmt.Errorf("no coordinator answers at %s through the proxy in %s. To go straight to this host, list it in no_proxy. (%s)",
			address, variable, failure.Message())
	}
	if cause := identity.explain(address); cause != nil {
		return cause
	}
	return fmt.Errorf("no coordinator answers at %s. Start one, or name it with -coordinator. (%s)", address, failure.Message())
}
