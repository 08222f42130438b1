package main

import (
	"encoding/json"
	"io"

	"github.com/spf13/cobra"
)

// jsonFlag adds --json to a command.
func jsonFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("json", false, "print the result as JSON")
}

// printJSON writes a result as one line.
func printJSON[T any](w io.Writer, result T) error {
	enc := json.NewEncoder(w)
	enc.SetEscapeHTML(false)
	return enc.Encode(result)
}

// printResult writes a result as JSON, or for people.
func printResult[T any](cmd *cobra.Command, asJSON bool, result *T, render func(io.Writer, *T) error) error {
	if asJSON {
		return printJSON(cmd.OutOrStdout(), result)
	}
	return render(cmd.OutOrStdout(), result)
}
