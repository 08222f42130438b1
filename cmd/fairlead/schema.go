package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"fairlead/internal/config"
)

func newSchema() *cobra.Command {
	cmd := &cobra.Command{
		Use:       "schema services|agent|conductor",
		Short:     "Print the JSON Schema of a kind of file, for editors",
		Example:   "  fairlead schema services > services.schema.json",
		Args:      cobra.ExactArgs(1),
		ValidArgs: []string{string(config.KindServices), string(config.KindAgent), string(config.KindConductor)},
		RunE: func(cmd *cobra.Command, args []string) error {
			schema, err := config.Schema(config.Kind(args[0]))
			if err != nil {
				return usageError{err}
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s\n", schema)
			return err
		},
	}
	jsonFlag(cmd) // The result is JSON either way.
	return cmd
}
