package main

import (
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"fairlead/internal/api"
	"fairlead/internal/cli/render"
	"fairlead/internal/config"
	"fairlead/internal/site"
)

func newFilter() *cobra.Command {
	cmd := &cobra.Command{
		Use: "filter", Short: "Drop or rate-limit packets for VIPs on every balancer", Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return usagef("filter needs add, remove or list") },
	}
	cmd.AddCommand(newFilterAdd(), newFilterRemove(), newFilterList())
	return cmd
}

// ruleKeys are the keys of a rule in the services file that are flags too.
var ruleKeys = []struct{ key, flag, usage string }{
	{"sources", "sources", "the clients' addresses or `prefixes`"},
	{"destinations", "destinations", "the VIPs' addresses or `prefixes`"},
	{"protocol", "protocol", "the `protocol`: tcp, udp or icmp"},
	{"source_ports", "source-ports", "the clients' `ports` or ranges"},
	{"ports", "ports", "the VIPs' `ports` or ranges"},
	{"flags", "flags", "TCP `flags` that are set, such as syn,fin"},
	{"not_flags", "not-flags", "TCP `flags` that are clear"},
	{"min_length", "min-length", "the least length of the IP packet, in `bytes`"},
	{"max_length", "max-length", "the greatest length of the IP packet, in `bytes`"},
	{"payload.bytes", "payload", "bytes of the TCP or UDP payload, in `hex`"},
	{"payload.offset", "payload-offset", "the `offset` of those bytes"},
	{"payload.mask", "payload-mask", "the bits of those bytes to compare, in `hex`"},
	{"rate", "rate", "let each balancer pass so many matching `packets` a second"},
}

func newFilterAdd() *cobra.Command {
	cmd := &cobra.Command{
		Use: "add NAME", Short: "Add a rule, or replace one that was added", Args: cobra.ExactArgs(1),
		Example: "  fairlead filter add ntp --protocol udp --source-ports 123 --for 1h\n" +
			"  fairlead filter add syn --flags syn --not-flags ack --rate 50000",
	}
	cmd.Flags().SortFlags = false
	given := map[string]*[]string{}
	for _, k := range ruleKeys {
		given[k.key] = cmd.Flags().StringArray(k.flag, nil, k.usage)
	}
	fragments := cmd.Flags().Bool("fragments", false, "match only fragments")
	lifetime := cmd.Flags().Duration("for", 0, "end the rule after this `duration` (default: never)")
	asJSON, connect := jsonFlag(cmd), connectFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if cmd.Flags().Changed("for") && *lifetime <= 0 {
			return usagef("--for must be above zero; leave it out for a rule that stays")
		}
		keys := map[string][]string{"name": args}
		for key, values := range given {
			if len(*values) > 0 {
				keys[key] = strings.Split(strings.ReplaceAll(strings.Join(*values, ","), " ", ""), ",")
			}
		}
		if *fragments {
			keys["fragments"] = []string{"true"}
		}
		rule, err := config.ParseRule(keys)
		if err != nil {
			return usageError{err}
		}
		request := func(c *api.Client) (site.Rule, error) {
			return c.AddRule(cmd.Context(), &api.AddRuleRequest{Rule: rule, For: *lifetime})
		}
		return ask(cmd, *asJSON, connect, request, func(w io.Writer, r *site.Rule) error { return render.Rule(w, "Added", r) })
	}
	return cmd
}

func newFilterRemove() *cobra.Command {
	cmd := &cobra.Command{Use: "remove NAME", Short: "Remove a rule that was added", Args: cobra.ExactArgs(1)}
	asJSON, connect := jsonFlag(cmd), connectFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		request := func(c *api.Client) (site.Rule, error) { return c.RemoveRule(cmd.Context(), args[0]) }
		return ask(cmd, *asJSON, connect, request, func(w io.Writer, r *site.Rule) error { return render.Rule(w, "Removed", r) })
	}
	return cmd
}

func newFilterList() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "Show the rules and what they have dropped", Args: cobra.NoArgs}
	asJSON, connect := jsonFlag(cmd), connectFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		request := func(c *api.Client) (api.Filter, error) { return c.Filter(cmd.Context()) }
		return ask(cmd, *asJSON, connect, request, func(w io.Writer, f *api.Filter) error { return render.Filter(w, f, time.Now()) })
	}
	return cmd
}
