package main

import (
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"fairlead/internal/cli/importer"
)

func newImport() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "import FILE",
		Short: "Print keepalived's or ipvsadm's configuration as a services file",
		Long: `Import reads keepalived.conf, or the output of "ipvsadm-save -n", and prints a services file with every
service in standby. Everything that it could not carry over is listed on standard error. FILE may be "-"
for standard input.`,
		Example: "  fairlead import /etc/keepalived/keepalived.conf > services.yaml\n  ipvsadm-save -n | fairlead import - > services.yaml",
		Args:    cobra.ExactArgs(1),
	}
	asJSON := jsonFlag(cmd)
	var options importer.Options
	cmd.Flags().StringVar(&options.ConfigID, "config-id", "", `the old balancer's host name, for keepalived's lines that start with "@"`)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		name, input := "stdin", cmd.InOrStdin()
		if args[0] != "-" {
			f, err := os.Open(args[0])
			if err != nil {
				return err
			}
			defer f.Close()
			name, input = args[0], f
		}
		result, err := importer.Import(name, input, options)
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), result)
		}
		for _, p := range result.Warnings {
			p.Message = "warning: " + p.Message
			fmt.Fprintln(cmd.ErrOrStderr(), p)
		}
		_, err = io.WriteString(cmd.OutOrStdout(), result.Text)
		return err
	}
	return cmd
}
