package main

import (
	"github.com/spf13/cobra"

	"fairlead/internal/cli/render"
)

func newRekey() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rekey",
		Short: "Change the site's hash key without breaking a connection",
		Long: `Change the site's hash key without breaking a connection.

Every adaptive table is replaced, and the old one is kept until it leads to no connection. Without --force the command
refuses where a service has a stock backend or an older agent, or flows that backends cannot list.`,
		Args: cobra.NoArgs,
	}
	force := cmd.Flags().Bool("force", false, "change the key even where that breaks connections")
	wait := cmd.Flags().Bool("wait", false, "wait until every agent has the new key")
	asJSON, connect := jsonFlag(cmd), connectFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, err := connect()
		if err != nil {
			return err
		}
		result, err := client.Rekey(cmd.Context(), *force)
		if err != nil {
			return err
		}
		if err := printResult(cmd, *asJSON, &result, render.Rekey); err != nil || !*wait {
			return err
		}
		return await(cmd, client, 0, arrived)
	}
	return cmd
}
