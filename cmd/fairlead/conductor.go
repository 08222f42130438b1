package main

import (
	"log/slog"

	"github.com/spf13/cobra"

	"fairlead/controlplane"
)

func newConductor() *cobra.Command {
	return newDaemon("conductor", "Run the daemon that decides for a site",
		func(cmd *cobra.Command, file string, reload <-chan struct{}, log *slog.Logger) error {
			return controlplane.Run(cmd.Context(), controlplane.Options{
				File: file, Reload: reload, Ready: notifyReady, Reloaded: notifyReloaded, Logger: log,
			})
		})
}
