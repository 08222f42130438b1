package testlab

import (
	"context"

	"fairlead/internal/lab/netns"
)

// Mute drops all that the kernel sends by a device, and leaves its link up.
func Mute(ctx context.Context, n *netns.Namespace, device string) error {
	_, err := n.Run(ctx, "tc", "qdisc", "add", "dev", device, "root", "pfifo", "limit", "0")
	return err
}

// Unmute undoes Mute.
func Unmute(ctx context.Context, n *netns.Namespace, device string) error {
	_, err := n.Run(ctx, "tc", "qdisc", "delete", "dev", device, "root")
	return err
}
