package main

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const (
	maxTokenFile     = 4096
	handshakeTimeout = 2 * time.Second
)

// credentialFiles holds paths. Each path comes from its flag, or else its environment variable, or
// else the credentials folder.
type credentialFiles struct {
	folder, ca, cert, key, token string
}

// credentials prove who the client is, and tell whom it trusts.
type credentials struct {
	files credentialFiles
	// Nil for plain text.
	tls *tls.Config
	// The last token that was read.
	token string
}

func (f *credentialFiles) addFlags() {
	flag.StringVar(&f.folder, "credentials", os.Getenv("REGATTA_CREDENTIALS"), "")
	flag.StringVar(&f.ca, "tls-ca", os.Getenv("REGATTA_TLS_CA"), "")
	flag.StringVar(&f.cert, "tls-cert", os.Getenv("REGATTA_TLS_CERT"), "")
	flag.StringVar(&f.key, "tls-key", os.Getenv("REGATTA_TLS_KEY"), "")
	flag.StringVar(&f.token, "token-file", os.Getenv("REGATTA_TOKEN_FILE"), "")
}

// resolve fills in the folder's files. Its errors never quote a value that is not an existing path,
// since a user may have given the secret itself.
func (f *credentialFiles) resolve() error {
	if info, err := os.Stat(f.folder); f.folder != "" && (err != nil || !info.IsDir()) {
		return errors.New("-credentials: there is no such folder, or it is out of this user's reach. Give its path")
	}
	for _, file := range []struct {
		path       *string
		flag, name string
	}{{&f.ca, "-tls-ca", "ca.crt"}, {&f.cert, "-tls-cert", "tls.crt"}, {&f.key, "-tls-key", "tls.key"}, {&f.token, "-token-file", "token"}} {
		if inFolder := filepath.Join(f.folder, file.name); *file.path == "" && f.folder != "" && isFile(inFolder) {
			*file.path = inFolder
		}
		if *file.path != "" && !isFile(*file.path) {
			return fmt.Errorf("%s: there is no such file, or it is out of this user's reach. Give its path", file.flag)
		}
	}
	if f.folder != "" && *f == (credentialFiles{folder: f.folder}) {
		return fmt.Errorf("-credentials: %s has no ca.crt, tls.crt, tls.key or token. Name one holder's folder, such as users/NAME", f.folder)
	}
	if (f.cert == "") != (f.key == "") {
		return errors.New("-tls-cert and -tls-key go together. Give both, or neither")
	}
	return nil
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

func (f credentialFiles) load() (*credentials, error) {
	if err := f.resolve(); err != nil {
		return nil, err
	}
	c := &credentials{files: f}
	if f == (credentialFiles{}) {
		return c, nil
	}
	c.tls = &tls.Config{NextProtos: []string{"h2"}}
	if f.ca != "" {
		pem, err := os.ReadFile(f.ca)
		if err != nil {
			return nil, fmt.Errorf("-tls-ca: %w", err)
		}
		if c.tls.RootCAs = x509.NewCertPool(); !c.tls.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("-tls-ca: %s is not a certificate in PEM", f.ca)
		}
	}
	if f.cert != "" {
		pair, err := tls.LoadX509KeyPair(f.cert, f.key)
		if err != nil {
			return nil, fmt.Errorf("-tls-cert and -tls-key: %s and %s are not a certificate and its unencrypted key, in PEM (%w)", f.cert, f.key, err)
		}
		c.tls.Certificates = []tls.Certificate{pair}
	}
	var err error
	if f.token != "" {
		c.token, err = readToken(f.token)
	}
	return c, err
}

func readToken(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("-token-file: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxTokenFile+1))
	if err != nil {
		return "", fmt.Errorf("-token-file: %w", err)
	}
	word := strings.Trim(strings.TrimPrefix(string(data), "\ufeff"), " \t\r\n\v\f")
	if word == "" || len(data) > maxTokenFile || strings.ContainsFunc(word, func(r rune) bool { return r < '!' || r > '~' }) {
		return "", fmt.Errorf("-token-file: %s must hold one word of printable ASCII", path)
	}
	return word, nil
}

// currentToken reads the file anew. A file that is being rewritten may be absent or empty for a
// moment, and the last token then stands in.
func (c *credentials) currentToken() string {
	if token, err := readToken(c.files.token); err == nil {
		c.token = token
	}
	return c.token
}

// explain says why TLS fails, by making one handshake and sending nothing else. It returns nil if
// TLS is not the problem.
func (c *credentials) explain(address string) error {
	refusal := func(format string, arguments ...any) error {
		return fmt.Errorf("cannot use the coordinator at %s: %s", address, fmt.Sprintf(format, arguments...))
	}
	connection, err := tls.DialWithDialer(&net.Dialer{Timeout: handshakeTimeout}, "tcp", address,
		cmp.Or(c.tls, &tls.Config{NextProtos: []string{"h2"}}))
	if err == nil {
		defer connection.Close()
	}
	var untrusted *tls.CertificateVerificationError
	switch {
	case c.tls == nil && (err == nil || errors.As(err, &untrusted)):
		return refusal("it uses TLS. Name your folder with -credentials or REGATTA_CREDENTIALS")
	case errors.As(err, &untrusted):
		return refusal("its certificate is not trusted under %s: %v. Check the CA, the host's name and the clock",
			cmp.Or(c.files.ca, "the roots of this system"), untrusted.Err)
	case c.tls != nil && errors.As(err, new(tls.RecordHeaderError)):
		return refusal("it does not use TLS. Connect without credentials, or give it some")
	case err != nil || !hangsUp(connection):
		return nil
	case c.files.cert == "":
		return refusal("it demands a client certificate. Give -tls-cert and -tls-key, or a folder with both")
	}
	return refusal("it refuses the client certificate %s, which has expired or is from another CA. "+
		"Make a new one with `coordinator credentials`", c.files.cert)
}

// hangsUp reports whether the server rejects this client. Under TLS 1.3 a server checks the
// client's certificate after the handshake. If it accepts the certificate, it sends data first.
func hangsUp(connection *tls.Conn) bool {
	connection.SetReadDeadline(time.Now().Add(handshakeTimeout))
	_, err := connection.Read(make([]byte, 1))
	return err != nil && !errors.Is(err, os.ErrDeadlineExceeded)
}
