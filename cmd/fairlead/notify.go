package main

import (
	"strings"

	"github.com/coreos/go-systemd/v22/daemon"
)

// notify tells systemd of a daemon's state, if systemd started it. A failure is left for systemd to notice.
func notify(lines ...string) { _, _ = daemon.SdNotify(false, strings.Join(lines, "\n")) }

func notifyReady() { notify(daemon.SdNotifyReady, "STATUS=running") }

func notifyReloading() { notify(daemon.SdNotifyReloading, daemon.SdNotifyMonotonicUsec()) }

func notifyReloaded(refusal error) {
	if refusal == nil {
		notifyReady()
		return
	}
	// A line end in the cause, which quotes the user's file, would begin another assignment.
	cause, _, _ := strings.Cut(refusal.Error(), "\n")
	notify(daemon.SdNotifyReady, "STATUS=running; the last reload was refused: "+cause)
}
