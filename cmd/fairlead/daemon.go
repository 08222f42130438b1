package main

import (
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

// newDaemon returns a command that reads a file, logs to standard error and reloads on SIGHUP.
func newDaemon(name, short string, run func(cmd *cobra.Command, file string, reload <-chan struct{}, log *slog.Logger) error) *cobra.Command {
	cmd := &cobra.Command{Use: name + " -c FILE", Short: short, Long: short + ".\n\nSIGHUP reloads its files.", Args: cobra.NoArgs}
	file := cmd.Flags().StringP("config", "c", defaultFile(name), "the "+name+" `file`")
	level := cmd.Flags().String("log-level", "info", "debug, info, warn or error")
	asJSON := cmd.Flags().Bool("json", false, "log as JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		var threshold slog.Level
		if threshold.UnmarshalText([]byte(*level)) != nil {
			return usagef("--log-level %q is not debug, info, warn or error", *level)
		}
		options := &slog.HandlerOptions{Level: threshold}
		var handler slog.Handler = slog.NewTextHandler(cmd.ErrOrStderr(), options)
		if *asJSON {
			handler = slog.NewJSONHandler(cmd.ErrOrStderr(), options)
		}
		return run(cmd, *file, onHangup(), slog.New(handler))
	}
	return cmd
}

func defaultFile(daemon string) string { return "/etc/fairlead/" + daemon + ".yaml" }

// onHangup returns a channel that fires after each SIGHUP, for the rest of the process's life.
func onHangup() <-chan struct{} {
	signals, reload := make(chan os.Signal, 1), make(chan struct{})
	signal.Notify(signals, syscall.SIGHUP)
	go func() {
		for range signals {
			notifyReloading()
			reload <- struct{}{}
		}
	}()
	return reload
}
