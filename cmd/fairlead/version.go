package main

import (
	"fmt"
	"runtime"

	"github.com/spf13/cobra"

	"fairlead/internal/buildinfo"
	"fairlead/internal/site"
)

type versionResult struct {
	Version  string        `json:"version"`
	Go       string        `json:"go"`
	Platform string        `json:"platform"`
	Engines  []site.Engine `json:"engines"`
}

func newVersion() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print the version and the engines that this build has",
		Args:  cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		v := versionResult{buildinfo.Version(), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH, []site.Engine{site.IPVS, site.XDP}}
		engines := "ipvs, xdp"
		if runtime.GOARCH != "amd64" {
			v.Engines, engines = []site.Engine{site.XDP}, "xdp only; IPVS is not built for "+runtime.GOARCH
		}
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), v)
		}
		_, err := fmt.Fprintf(cmd.OutOrStdout(), "fairlead %s (%s, %s)\nengines: %s\n", v.Version, v.Go, v.Platform, engines)
		return err
	}
	return cmd
}
