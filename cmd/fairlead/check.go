package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"fairlead/internal/config"
)

func newCheck() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check FILE...",
		Short: "Validate services, agent and conductor files",
		Long: `Check tells the three kinds of file apart by their keys, and prints "file:line: cause" for every
error and warning. It also checks the services file that an agent or conductor file names.
The exit status is 1 if any file has an error; warnings do not change it.`,
		Example: "  fairlead check services.yaml\n  fairlead check --other-host hosts/*.yaml",
		Args:    cobra.MinimumNArgs(1),
	}
	asJSON := jsonFlag(cmd)
	var options config.CheckOptions
	cmd.Flags().BoolVar(&options.OtherHost, "other-host", false, "only warn of unset variables and unreadable files, which the file's own host may have")
	cmd.RunE = func(cmd *cobra.Command, paths []string) error {
		var verdict error
		for _, path := range paths {
			report := config.Check(path, options)
			if !report.Valid {
				verdict = errReported
			}
			if !*asJSON {
				printReport(cmd.OutOrStdout(), cmd.ErrOrStderr(), report)
			} else if err := printJSON(cmd.OutOrStdout(), report); err != nil {
				return err
			}
		}
		return verdict
	}
	return cmd
}

func printReport(stdout, stderr io.Writer, r config.Report) {
	for _, p := range r.Errors {
		fmt.Fprintln(stderr, p)
	}
	for _, p := range r.Warnings {
		p.Message = "warning: " + p.Message
		fmt.Fprintln(stderr, p)
	}
	switch {
	case r.HostDependent:
		fmt.Fprintf(stderr, "If %s is meant for another host, check it with --other-host.\n", r.File)
	case !r.Valid:
	case r.Services == 0:
		fmt.Fprintf(stdout, "%s: valid %s file\n", r.File, r.Kind)
	default:
		fmt.Fprintf(stdout, "%s: valid %s file (services: %d, backends: %d)\n", r.File, r.Kind, r.Services, r.Backends)
	}
}
