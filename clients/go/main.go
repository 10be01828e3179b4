// Command regatta-go submits, watches and downloads Regatta jobs with Go's standard library alone.
package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"
)

const usage = `usage: regatta-go [-coordinator HOST:PORT] COMMAND

  submit JOB.json                  prints the job's id
  watch JOB                        prints its progress until it ends
  download JOB FILE.safetensors    writes its latest model

The coordinator is REGATTA_COORDINATOR by default, or else localhost:29520.
`

func main() {
	address := flag.String("coordinator", cmp.Or(os.Getenv("REGATTA_COORDINATOR"), "localhost:29520"), "")
	flag.Usage = func() { fmt.Fprint(os.Stderr, usage) }
	flag.Parse()
	if err := run(dial(*address), flag.Arg(0), flag.NArg()-1); err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

func run(c *connection, command string, arguments int) (err error) {
	defer func() {
		if problem := recover(); problem == errMalformed {
			err = errMalformed
		} else if problem != nil {
			panic(problem)
		}
	}()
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
