package table

import (
	"math"
	"net/netip"
	"testing"

	"fairlead/internal/site"
)

var countingKey = site.Key{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}

// The vectors are those of SipHash-1-3 in the siphasher crate: the message of length n is the bytes 0 to n-1.
func TestKeyedPassesPublishedVectors(t *testing.T) {
	for length, want := range map[int]uint64{
		0: 0xabac0158050fc4dc, 1: 0xc9f49bf37d57ca93, 6: 0xc50d2b50c59f22a7, 7: 0xd3927d989bb11140, 8: 0x369095118d299a8e,
		15: 0xd320d86d2a519956, 16: 0xcc4fdd1a7d908b66, 18: 0x8ffc389cb473e63e, 63: 0x9d199062b7bbb3a8,
	} {
		message := make([]byte, length)
		for i := range message {
			message[i] = byte(i)
		}
		if got := Keyed(countingKey, message); got != want {
			t.Errorf("%d bytes: got %#x, want %#x", length, got, want)
		}
	}
}

func TestSequentialClientsSpreadEvenly(t *testing.T) {
	const flows = 1 << 16
	nextAddress := func(c netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(c.Addr().Next(), c.Port()) }
	nextPort := func(c netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(c.Addr(), c.Port()+1) }
	for buckets, slot := range map[int]func(netip.AddrPort) int{
		1024:       func(c netip.AddrPort) int { return KeyedSlot(countingKey, c, site.HashFlow, 1024) },
		MaglevSize: func(c netip.AddrPort) int { return Slot(c, site.HashFlow) },
	} {
		for name, next := range map[string]func(netip.AddrPort) netip.AddrPort{"addresses": nextAddress, "ports": nextPort} {
			for _, first := range []string{"10.0.0.0:0", "[2001:db8::]:0"} {
				counts, client := make([]float64, buckets), netip.MustParseAddrPort(first)
				for range flows {
					counts[slot(client)]++
					client = next(client)
				}
				chiSquare, mean := 0.0, flows/float64(buckets)
				for _, n := range counts {
					chiSquare += (n - mean) * (n - mean) / mean
				}
				if deviations := (chiSquare - float64(buckets-1)) / math.Sqrt(2*float64(buckets-1)); math.Abs(deviations) > 4 {
					t.Errorf("%s from %s over %d buckets: chi-square is %.1f standard deviations off", name, first, buckets, deviations)
				}
			}
		}
	}
}
