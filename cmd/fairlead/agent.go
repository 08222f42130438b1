package main

import (
	"log/slog"

	"github.com/spf13/cobra"

	"fairlead/agent"
	"fairlead/controlplane"
)

func newAgent() *cobra.Command {
	return newDaemon("agent", "Run the daemon of a balancer or a backend",
		func(cmd *cobra.Command, file string, reload <-chan struct{}, log *slog.Logger) error {
			return agent.Run(cmd.Context(), agent.Options{
				File: file, Reload: reload, Ready: notifyReady, Reloaded: notifyReloaded, Logger: log, Conductor: controlplane.Run,
			})
		})
}
