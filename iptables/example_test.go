package iptables_test

import (
	"context"
	"log"

	"fairlead/iptables"
)

// This leaves only port 443 of a VIP open. Calling Apply again repairs the rules, and an empty list removes them.
func Example() {
	driver, err := iptables.New(iptables.Config{Owner: "example"})
	if err != nil {
		log.Fatal(err)
	}
	defer driver.Close()

	err = driver.Apply(context.Background(), []iptables.Chain{{
		Family: iptables.IPv4, Table: iptables.Filter, Name: "vip", Hooks: []iptables.Hook{iptables.Input},
		Rules: []iptables.Rule{
			{"-d", "192.0.2.10", "-p", "tcp", "--dport", "443", "-j", "ACCEPT"},
			{"-d", "192.0.2.10", "-j", "DROP"},
		},
	}})
	if err != nil {
		log.Print(err)
	}
}
