package ipvs_test

import (
	"context"
	"log"
	"net/netip"

	"fairlead/ipvs"
)

// A table is changed by building the new one beside the old.
func Example() {
	ctx := context.Background()
	driver, err := ipvs.New()
	if err != nil {
		log.Fatal(err)
	}
	a := ipvs.Destination{Address: netip.MustParseAddr("198.51.100.11"), Weight: 1}
	b := ipvs.Destination{Address: netip.MustParseAddr("198.51.100.12"), Weight: 2}
	old := ipvs.Service{Mark: ipvs.FirstMark, HashPort: true, Destinations: []ipvs.Destination{a}}
	next := ipvs.Service{Mark: ipvs.FirstMark + 1, HashPort: true, Destinations: []ipvs.Destination{a, b}}
	if err := driver.Apply(ctx, []ipvs.Service{old, next}); err != nil {
		log.Fatal(err)
	}

	// Now have the firewall give packets next.Mark, and wait until Stats shows no entries under old.Mark.

	if err := driver.Apply(ctx, []ipvs.Service{next}); err != nil {
		log.Fatal(err)
	}
}
