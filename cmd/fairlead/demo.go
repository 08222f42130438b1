package main

import (
	"errors"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"fairlead/internal/bfd"
	"fairlead/internal/cli/demo"
	"fairlead/internal/lab/guest"
	"fairlead/internal/site"
)

func newDemo() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Run a site in network namespaces, break it, and count broken connections",
		Long: `Run a client, a router, a conductor, two balancers and their backends in network namespaces. Under
traffic, drain a backend, add one and kill a balancer, and count the connections that break.

It needs root, and for IPVS also iptables. It leaves the machine's own network alone, and nothing behind.`,
		Args: cobra.NoArgs,
	}
	names := cmd.Flags().StringSlice("engines", []string{string(site.XDP)}, "the balancers' `engines`: xdp, ipvs, or ipvs,xdp for one of each")
	hold := cmd.Flags().Duration("hold-time", 3*time.Second, "how long the router waits for a silent balancer, without BFD")
	interval := cmd.Flags().Duration("bfd", 100*time.Millisecond, "the `interval` of BFD, of which a balancer may miss 3; 0 turns BFD off")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		engines, err := parseEngines(*names)
		if err != nil {
			return err
		}
		if *hold < 3*time.Second || *hold > time.Minute || *hold%time.Second != 0 {
			return usagef("--hold-time %s is not a whole number of seconds from 3s to 1m", *hold)
		}
		if guest.Inside() && !cmd.Flags().Changed("bfd") {
			*interval = *hold / 4 // an emulated processor cannot keep the usual pace
		}
		if *interval != 0 && (*interval < bfd.MinInterval || 3**interval >= *hold) {
			return usagef("--bfd %s is neither 0 nor from %s to less than a third of --hold-time", *interval, bfd.MinInterval)
		}
		program, err := os.Executable()
		if err != nil {
			return err
		}
		// A closed terminal or pipe must not end the process before it has cleaned up.
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGHUP, syscall.SIGPIPE)
		defer stop()
		err = demo.Run(ctx, demo.Options{Program: program, Engines: engines, HoldTime: *hold, BFD: *interval, View: demoView(cmd.OutOrStdout(), *asJSON)})
		if errors.Is(err, demo.ErrBroken) {
			return errReported
		}
		return err
	}
	return cmd
}

func parseEngines(names []string) (engines []site.Engine, err error) {
	if len(names) == 0 || len(names) > 2 {
		return nil, usagef("--engines takes one engine, or one for each of the two balancers")
	}
	for _, name := range names {
		engine := site.Engine(strings.ToLower(strings.TrimSpace(name)))
		if engine != site.IPVS && engine != site.XDP {
			return nil, usagef("--engines: %q is neither ipvs nor xdp", name)
		}
		engines = append(engines, engine)
	}
	return engines, nil
}

func demoView(w io.Writer, asJSON bool) demo.View {
	file, isFile := w.(*os.File)
	switch {
	case asJSON:
		return demo.JSON(w)
	case isFile && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb":
		return demo.Terminal(w, os.Getenv("NO_COLOR") == "")
	default:
		return demo.Plain(w)
	}
}
