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

// chooseProxy has grpc-go, which reads other variables than the rest of Regatta, use the same proxy.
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
	// Go takes the variables in capitals first, and those in lower case if they are empty.
	return errors.Join(os.Setenv("HTTPS_PROXY", proxy), os.Setenv("NO_PROXY", ","))
}
