package rtnl

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
)

// LoadFOU loads the FOU modules, which the kernel, unlike those of tunnel devices, does not load on demand.
func LoadFOU(ctx context.Context) error {
	modprobe, err := exec.LookPath("modprobe")
	if err != nil {
		modprobe = "/sbin/modprobe"
	}
	if out, err := exec.CommandContext(ctx, modprobe, "fou").CombinedOutput(); err != nil {
		return fmt.Errorf("modprobe fou: %w: %s", err, bytes.TrimSpace(out))
	}
	// A kernel without IPv6 has no fou6, and only sending over IPv6 needs it.
	_ = exec.CommandContext(ctx, modprobe, "fou6").Run()
	return nil
}
