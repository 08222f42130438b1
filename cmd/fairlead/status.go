package main

import (
	"io"
	"time"

	"github.com/spf13/cobra"

	"fairlead/internal/api"
	"fairlead/internal/cli/render"
)

func newStatus() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show the site's services, backends and agents", Args: cobra.NoArgs}
	asJSON, connect := jsonFlag(cmd), connectFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		request := func(c *api.Client) (api.Status, error) { return c.Status(cmd.Context()) }
		return ask(cmd, *asJSON, connect, request, func(w io.Writer, s *api.Status) error { return render.Status(w, s, time.Now()) })
	}
	return cmd
}
