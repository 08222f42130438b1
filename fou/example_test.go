package fou_test

import (
	"context"
	"errors"
	"log"
	"net/netip"

	"fairlead/fou"
)

// Whatever this host routes to 240.0.0.1 reaches 198.51.100.11 on UDP port 5555.
func Example() {
	driver, err := fou.New()
	if err != nil {
		log.Fatal(err)
	}
	defer driver.Close()
	err = driver.Apply(context.Background(), fou.State{
		Port4:   5555,
		Sources: []netip.Addr{netip.MustParseAddr("198.51.100.2")},
		Routes:  []fou.Route{{Alias: netip.MustParseAddr("240.0.0.1"), Backend: netip.MustParseAddr("198.51.100.11")}},
	})
	if failed, ok := errors.AsType[*fou.RouteError](err); ok {
		log.Printf("%s is out of reach, and the other routes work: %v", failed.Route.Backend, failed.Err)
	} else if err != nil {
		log.Print(err)
	}
}
