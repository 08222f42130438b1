package main

import (
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"fairlead/internal/api"
	"fairlead/internal/cli/render"
	"fairlead/internal/config"
)

func newPlan() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "plan FILE",
		Short: "Say what a services file would change, and how many connections are at risk",
		Args:  cobra.ExactArgs(1),
	}
	asJSON, connect := jsonFlag(cmd), connectFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		proposal, err := readProposal(cmd, args[0])
		if err != nil {
			return err
		}
		return ask(cmd, *asJSON, connect, func(c *api.Client) (api.Outcome, error) { return c.Plan(cmd.Context(), proposal) }, render.Outcome)
	}
	return cmd
}

// readProposal reads a services file, or standard input for "-", and checks it before the conductor is troubled.
func readProposal(cmd *cobra.Command, path string) (*api.Proposal, error) {
	input, name := cmd.InOrStdin(), "standard input"
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		input, name = file, path
	}
	content, err := io.ReadAll(io.LimitReader(input, config.MaxFileSize+1))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if _, err := config.ParseServices(name, content); err != nil {
		return nil, err
	}
	return &api.Proposal{Name: name, Content: content}, nil
}
