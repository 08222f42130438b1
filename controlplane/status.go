package controlplane

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"fairlead/internal/api"
)

func (c *conductor) status(context.Context, *api.None) (api.Status, error) {
	c.mu.Lock()
	s, agents, reloadErr, saveErr := c.published.snapshot, maps.Clone(c.agents), c.reloadErr, c.saveErr
	c.mu.Unlock()

	status := api.Describe(s)
	for _, name := range slices.Sorted(maps.Keys(agents)) {
		status.Agents = append(status.Agents, agents[name])
	}
	if reloadErr != nil {
		status.Warnings = append(status.Warnings, fmt.Sprintf("the configuration was refused and the last accepted one stays in force: %v", reloadErr))
	}
	if saveErr != nil {
		status.Warnings = append(status.Warnings, fmt.Sprintf("the state is not stored: %v", saveErr))
	}
	return status, nil
}
