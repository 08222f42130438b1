package main

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"fairlead/internal/config"
	"fairlead/internal/host/stock"
)

const backendSetupServices = "/etc/fairlead/services.yaml"

type backendSetupResult struct {
	Backends  []string       `json:"backends"`
	Addresses []netip.Addr   `json:"addresses"`
	Services  []string       `json:"services"`
	VIPs      []netip.Prefix `json:"vips"`
	Changed   bool           `json:"changed"`
	Warnings  []string       `json:"warnings,omitempty"`
	Script    string         `json:"script,omitempty"`
}

func newBackendSetup() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "backend-setup",
		Short: "Set up this host as a stock backend, which runs no agent",
		Long: `Set up this host as a stock backend, which runs no agent: FOU ports, the devices that unwrap
packets, local VIPs and firewall rules. It is safe to repeat. Run it at every boot, and whenever
the host's VIPs, ports or tunnel settings change. 'fairlead cleanup' undoes it.`,
		Example: `  sudo fairlead backend-setup --services services.yaml
  fairlead backend-setup --services services.yaml --name web1 --print | ssh root@web1 sh`,
		Args: cobra.NoArgs,
	}
	path := cmd.Flags().String("services", backendSetupServices, "the site's services `file`")
	names := cmd.Flags().StringArray("name", nil, "the `backend` that this host is; may be repeated (default: those with an address of this host)")
	state := cmd.Flags().String("state", config.DefaultState, "the `directory` that keeps the original ARP settings")
	printOnly := cmd.Flags().Bool("print", false, "change nothing, and print a shell script that does the same")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if _, err := os.Stat(*path); errors.Is(err, fs.ErrNotExist) && !cmd.Flags().Changed("services") {
			return usagef("backend-setup takes the VIPs and ports from the site's services file: give --services FILE, or put it at %s", *path)
		}
		plan, err := stockPlan(*path, *names)
		if err != nil {
			return err
		}
		result := backendSetupResult{Backends: plan.Backends, Addresses: plan.Addresses, VIPs: plan.VIPs(), Warnings: plan.Warnings()}
		for _, s := range plan.Services {
			result.Services = append(result.Services, s.Name)
		}
		switch {
		case *printOnly:
			result.Script, err = plan.Script()
		case os.Geteuid() != 0:
			err = errors.New("backend-setup changes the kernel's settings: run it as root, or see what it would do with --print")
		default:
			var done stock.Result
			done, err = stock.Apply(cmd.Context(), plan, *state)
			result.Changed, result.Warnings = done.Changes > 0, done.Warnings
		}
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), result)
		}
		return result.print(cmd)
	}
	return cmd
}

func stockPlan(path string, names []string) (stock.Plan, error) {
	file, err := config.LoadServices(path)
	if err != nil {
		return stock.Plan{}, err
	}
	plan, err := stock.Find(file, names)
	if err != nil {
		return stock.Plan{}, fmt.Errorf("%s: %w", path, err)
	}
	return plan, nil
}

func (r backendSetupResult) print(cmd *cobra.Command) error {
	for _, warning := range r.Warnings {
		fmt.Fprintln(cmd.ErrOrStderr(), "warning:", warning)
	}
	text := r.Script
	if text == "" {
		verb := "was already"
		if r.Changed {
			verb = "is now"
		}
		text = fmt.Sprintf("This host %s set up as backend %s, for %s.\nThe set-up lasts until the next boot.\n",
			verb, strings.Join(r.Backends, " and "), strings.Join(r.Services, ", "))
	}
	_, err := fmt.Fprint(cmd.OutOrStdout(), text)
	return err
}
