package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"strings"
)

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

// chooseProxy makes grpc-go use the same proxy as the rest of Regatta. By itself, grpc-go reads
// different environment variables.
func chooseProxy(address string) error {
	proxy := ""
	if variable := proxyVariable(address); variable != "" {
		proxy = os.Getenv(variable)
		if parsed, err := url.Parse(proxy); err != nil || parsed.Scheme != "http" || parsed.Port() == "" {
			// The value may hold a password.
			return fmt.Errorf("%s is not http://HOST:PORT", variable)
		}
	}
	if proxy == "" {
		return os.Setenv("NO_PROXY", "*")
	}
	// Go reads the variables in capitals first, and falls back to the lower-case ones if those are
	// empty. So NO_PROXY is set to a list that is not empty, but names no host.
	return errors.Join(os.Setenv("HTTPS_PROXY", proxy), os.Setenv("NO_PROXY", ","))
}
