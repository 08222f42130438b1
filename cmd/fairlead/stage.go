package main

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"fairlead/internal/api"
	"fairlead/internal/cli/render"
	"fairlead/internal/site"
)

func newStage() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "stage SERVICE standby|canary|live",
		Short: "Say which balancers announce a service",
		Long: `Say which balancers announce a service: none, the canaries, or all.

Services that share an address move together. The stage holds until the services file agrees with it.
With --dry-run it only says how many connections would be at risk, from another balancer to these or back.`,
		Example: "  fairlead stage web canary --canary lb1 --dry-run\n  fairlead stage web canary --canary lb1\n  fairlead stage web live",
		Args:    cobra.ExactArgs(2),
	}
	canary := cmd.Flags().StringSlice("canary", nil, "the `balancers` that announce at the stage canary (default: those in the services file)")
	dryRun := cmd.Flags().Bool("dry-run", false, "say what is at risk, and change nothing")
	asJSON, connect := jsonFlag(cmd), connectFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		stage := site.Stage(strings.ToLower(args[1]))
		if !slices.Contains(site.Stages, stage) {
			return usagef("stage %q is not standby, canary or live", args[1])
		}
		if stage != site.Canary && len(*canary) > 0 {
			return usagef("--canary goes only with the stage canary")
		}
		request := &api.StageRequest{Service: args[0], Stage: stage, Canary: *canary}
		send, show := (*api.Client).Stage, render.Stage
		if *dryRun {
			send, show = (*api.Client).PlanStage, render.StagePlan
		}
		return ask(cmd, *asJSON, connect, func(c *api.Client) (api.StageResult, error) { return send(c, cmd.Context(), request) }, show)
	}
	return cmd
}
