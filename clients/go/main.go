// Command regatta-go submits, watches and downloads Regatta jobs.
package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"

	"regatta-go/pb"
)

const usage = `usage: regatta-go [FLAGS] COMMAND

  submit JOB.json                  prints the job's id
  watch JOB                        prints its progress until it ends
  download JOB FILE.safetensors    writes its latest model

  -coordinator HOST:PORT           by default localhost:29520
  -credentials FOLDER              from "coordinator credentials"; has the four files below
  -tls-ca FILE                     the authority to trust (ca.crt)
  -tls-cert FILE, -tls-key FILE    for mutual TLS (tls.crt, tls.key)
  -token-file FILE                 read for each call (token)

Each flag has a variable: REGATTA_TLS_CA for -tls-ca. Any of the last five turns on TLS.
`

func main() {
	address := flag.String("coordinator", cmp.Or(os.Getenv("REGATTA_COORDINATOR"), "localhost:29520"), "")
	var files credentialFiles
	files.addFlags()
	flag.Usage = func() { fmt.Fprint(os.Stderr, usage) }
	flag.Parse()
	identity, err := files.load()
	if err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(2)
	}
	client, err := dial(*address, identity, flag.Arg(0) == "download")
	if err == nil {
		err = run(client, flag.Arg(0), flag.NArg()-1)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "error:", explainFailure(err, *address, identity))
		os.Exit(1)
	}
}

func run(c pb.CoordinatorServiceClient, command string, arguments int) error {
	switch {
	case command == "submit" && arguments == 1:
		return submit(c, flag.Arg(1))
	case command == "watch" && arguments == 1:
		return watch(c, flag.Arg(1))
	case command == "download" && arguments == 2:
		return download(c, flag.Arg(1), flag.Arg(2))
	}
	flag.Usage()
	os.Exit(2)
	return nil
}
