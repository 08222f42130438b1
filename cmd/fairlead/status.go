package main

import (
	"time"

	"github.com/spf13/cobra"

	"fairlead/internal/cli/render"
)

func newStatus() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show the site's services, backends and agents", Args: cobra.NoArgs}
	asJSON, connect := jsonFlag(cmd), connectFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, err := connect()
		if err != nil {
			return err
		}
		status, err := client.Status(cmd.Context())
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), status)
		}
		return render.Status(cmd.OutOrStdout(), &status, time.Now())
	}
	return cmd
}
