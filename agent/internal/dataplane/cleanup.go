package dataplane

import (
	"context"
	"errors"
	"log/slog"

	"fairlead/agent/internal/ipvsengine"
	"fairlead/ebpf"
	"fairlead/internal/config"
	"fairlead/internal/host/localvip"
)

// Cleanup removes all that either role put into the kernel.
func Cleanup(ctx context.Context, cfg *config.Agent, log *slog.Logger) error {
	// VIPs first, so that none is left local without the rules that guard the host's own listeners.
	return errors.Join(
		localvip.Cleanup(ctx, cfg.State),
		ipvsengine.Cleanup(ctx, ipvsConfig(cfg, log)),
		ebpf.Remove(cfg.State),
	)
}
