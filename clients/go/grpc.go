package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"
)

const (
	coordinatorService  = "regatta.v1.CoordinatorService/"
	callTimeout         = 30 * time.Second
	maxMessageBytes     = 40 << 20
	codeUnavailable     = "14"
	codeUnauthenticated = "16"
)

// errUnreachable marks a call that is worth repeating.
var errUnreachable = errors.New("no coordinator answers")

// errUnauthenticated marks a call that a newer token might get through.
var errUnauthenticated = errors.New("the coordinator refuses this client")

// A connection makes gRPC calls, which are HTTP/2 requests with length-prefixed messages.
type connection struct {
	address   string
	scheme    string
	identity  *credentials
	transport *http.Transport
}

// dial notices a silent peer within 15 s, unless the connection is for tensors: behind a slow relay,
// the answer to a ping waits for all that were sent before it.
func dial(address string, identity *credentials, tensors bool) *connection {
	pingTimeout := 10 * time.Second
	if tensors {
		pingTimeout = 10 * time.Minute
	}
	transport := &http.Transport{
		Protocols:           new(http.Protocols),
		TLSClientConfig:     identity.tls.Clone(),
		TLSHandshakeTimeout: 5 * time.Second,
		DialContext:         connect,
		HTTP2:               &http.HTTP2Config{SendPingTimeout: 5 * time.Second, PingTimeout: pingTimeout},
	}
	if identity.tls == nil {
		transport.Protocols.SetUnencryptedHTTP2(true)
		return &connection{address, "http://", identity, transport}
	}
	transport.Protocols.SetHTTP2(true)
	return &connection{address, "https://", identity, transport}
}

// stream sends one request, and hands each response to receive.
func (c *connection) stream(ctx context.Context, method string, request []byte, receive func(message) error) error {
	body := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(request))), request...)
	post, err := http.NewRequestWithContext(ctx, "POST", c.scheme+c.address+"/"+method, bytes.NewReader(body))
	if err != nil {
		return fmt.Errorf("%q is not HOST:PORT: %w", c.address, err)
	}
	post.Header.Set("Content-Type", "application/grpc")
	post.Header.Set("Te", "trailers")
	if token := c.identity.currentToken(); token != "" {
		post.Header.Set("Authorization", "Bearer "+token)
	}
	// An http.Client would follow redirects, and take the token along.
	response, err := c.transport.RoundTrip(post)
	if err != nil {
		return c.unreachable(err)
	}
	defer response.Body.Close()
	for {
		var prefix [5]byte
		if _, err := io.ReadFull(response.Body, prefix[:]); err == io.EOF {
			return c.outcome(response)
		} else if err != nil {
			return c.unreachable(err)
		}
		size := binary.BigEndian.Uint32(prefix[1:])
		if prefix[0] != 0 || size > maxMessageBytes {
			return errMalformed
		}
		data := make([]byte, size)
		if _, err := io.ReadFull(response.Body, data); err != nil {
			return c.unreachable(err)
		}
		if err := receive(parse(data)); err != nil {
			return err
		}
	}
}

// call is for a method with one response.
func (c *connection) call(method string, request []byte) (response message, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	err = c.stream(ctx, method, request, func(m message) error {
		response = m
		return nil
	})
	return response, err
}

func (c *connection) outcome(response *http.Response) error {
	fields := response.Trailer
	if fields.Get("Grpc-Status") == "" {
		fields = response.Header // A call that fails at once has no trailer.
	}
	text, _ := url.PathUnescape(fields.Get("Grpc-Message"))
	switch fields.Get("Grpc-Status") {
	case "0":
		return nil
	case codeUnauthenticated:
		return fmt.Errorf("%w: %s", errUnauthenticated, text)
	case "", codeUnavailable:
		return c.unreachable(errors.New("the call was cut off. " + text))
	}
	return errors.New(text)
}

func (c *connection) unreachable(cause error) error {
	if variable := proxyVariable(c.address); variable != "" {
		return fmt.Errorf("%w at %s through the proxy in %s. To go straight to this host, list it in no_proxy. (%w)",
			errUnreachable, c.address, variable, cause)
	}
	return fmt.Errorf("%w at %s. Start one, or name it with -coordinator. (%w)", errUnreachable, c.address, cause)
}
