package main

import (
	"bufio"
	"context"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strings"
	"time"
)

const connectTimeout = 5 * time.Second

// firstSet gives the first of the variables that exists, and its value.
func firstSet(names ...string) (name, value string) {
	for _, name := range names {
		if value, set := os.LookupEnv(name); set {
			return name, value
		}
	}
	return "", ""
}

// proxyVariable names the proxy through which address is reached, by gRPC's rules. It is empty if
// there is none, as for loopback.
func proxyVariable(address string) string {
	host, _, _ := net.SplitHostPort(strings.ToLower(address))
	ip, _ := netip.ParseAddr(host)
	name, proxy := firstSet("grpc_proxy", "https_proxy", "http_proxy")
	if proxy == "" || host == "localhost" || ip.IsLoopback() {
		return ""
	}
	_, listed := firstSet("no_grpc_proxy", "no_proxy")
	for _, entry := range strings.Split(strings.ToLower(listed), ",") {
		entry = strings.TrimSpace(entry)
		network, _ := netip.ParsePrefix(entry)
		if entry != "" && strings.HasSuffix(host, entry) || network.Contains(ip) {
			return ""
		}
	}
	return name
}

// connect opens a TCP connection to address, or a tunnel to it through the proxy.
func connect(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: connectTimeout}
	variable := proxyVariable(address)
	if variable == "" {
		return dialer.DialContext(ctx, network, address)
	}
	proxy, err := url.Parse(os.Getenv(variable))
	if err != nil || proxy.Scheme != "http" || proxy.Port() == "" {
		// The value may hold a password.
		return nil, fmt.Errorf("%s is not http://HOST:PORT", variable)
	}
	connection, err := dialer.DialContext(ctx, network, proxy.Host)
	if err != nil {
		return nil, err
	}
	request := &http.Request{Method: "CONNECT", URL: &url.URL{Opaque: address}, Host: address, Header: http.Header{}}
	if proxy.User != nil {
		password, _ := proxy.User.Password()
		login := base64.StdEncoding.EncodeToString([]byte(proxy.User.Username() + ":" + password))
		request.Header.Set("Proxy-Authorization", "Basic "+login)
	}
	opened := tunnel{connection, bufio.NewReader(connection)}
	if err := opened.ask(request); err != nil {
		connection.Close()
		return nil, err
	}
	return opened, nil
}

// A tunnel keeps what its server sent along with the proxy's answer.
type tunnel struct {
	net.Conn
	reader *bufio.Reader
}

func (t tunnel) Read(data []byte) (int, error) { return t.reader.Read(data) }

func (t tunnel) ask(request *http.Request) error {
	t.SetDeadline(time.Now().Add(connectTimeout))
	defer t.SetDeadline(time.Time{})
	if err := request.Write(t); err != nil {
		return err
	}
	response, err := http.ReadResponse(t.reader, request)
	if err == nil && response.StatusCode/100 != 2 {
		return fmt.Errorf("the proxy answers %s", response.Status)
	}
	return err
}
