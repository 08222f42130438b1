package bgp_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	"fairlead/bgp"
)

// This announces one VIP to one router.
func Example() {
	driver, err := bgp.New(bgp.Config{ASN: 65001})
	if err != nil {
		log.Fatal(err)
	}
	defer driver.Close()

	err = driver.Apply(context.Background(), bgp.State{
		Peers:  []bgp.Peer{{Address: netip.MustParseAddr("198.51.100.1"), ASN: 65000}},
		Routes: []bgp.Route{{Prefix: netip.MustParsePrefix("192.0.2.10/32"), MED: 50}},
	})
	if err != nil {
		log.Print(err)
		return
	}
	for _, peer := range driver.Stats().Peers {
		fmt.Println(peer.Address, peer.State, peer.Problem)
	}
}

func ExampleParseCommunity() {
	fmt.Println(bgp.ParseCommunity("no-export"))
	// Output: 65535:65281 <nil>
}
