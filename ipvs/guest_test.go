package ipvs

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"fairlead/internal/lab/guest"
	"fairlead/internal/lab/labtest"
)

func TestGuestDriverReadsBackWhatItApplied(t *testing.T) {
	guest.Need(t)
	n := labtest.Namespace(t)
	var d *Driver
	labtest.Must(t, n.Do(func() (err error) {
		d, err = New()
		return err
	}))
	shell := func(script string) {
		_, err := n.Run(context.Background(), "sh", "-ec", script)
		labtest.Must(t, err)
	}
	defer shell("ipvsadm -C")
	shell("ipvsadm -A -t 192.0.2.1:80 -s mh")

	// Enough destinations for a dump of many messages.
	large := Service{Mark: FirstMark, HashPort: true}
	for i := range 1000 {
		large.Destinations = append(large.Destinations, Destination{netip.AddrFrom4([4]byte{240, 0, byte(i), byte(i >> 8)}), uint32(1 + i%3)})
	}
	want := []Service{large, {Mark: LastMark, IPv6: true, OnePacket: true, Destinations: []Destination{to("fd00::2", 1), to("fd00::1", 5)}}}
	check := func(what string, writes uint64) {
		t.Helper()
		stats, err := d.Stats(t.Context())
		labtest.Must(t, err)
		var have []Service
		for _, s := range stats.Services {
			have = append(have, s.Service)
		}
		if diff := cmp.Diff(want, have, cmpopts.EquateComparable(netip.Addr{})); diff != "" || stats.Writes != writes {
			t.Fatalf("%s: %d writes, want %d\n%s", what, stats.Writes, writes, diff)
		}
		if !slices.Equal(stats.Foreign, []Foreign{{Address: netip.MustParseAddrPort("192.0.2.1:80"), Protocol: "tcp"}}) {
			t.Fatalf("%s: foreign services are %v", what, stats.Foreign)
		}
	}
	const built = 1002 + 2*2
	labtest.Must(t, d.Apply(t.Context(), want), d.Apply(t.Context(), want))
	check("applied twice", built)

	if err := d.Apply(t.Context(), []Service{{Mark: LastMark, IPv6: true}}); err == nil {
		t.Error("an edit of a live service was accepted")
	}
	check("refused", built)

	want[0].Destinations = slices.Delete(want[0].Destinations, 10, 12)
	labtest.Must(t, d.Apply(t.Context(), want))
	check("two destinations deleted", built+2)

	shell("ipvsadm -E -f 1174405120 -s mh -b mh-port,mh-fallback")
	want[0].Altered = true
	check("altered by hand", built+2)

	want = nil
	labtest.Must(t, d.Apply(t.Context(), nil), d.Close())
	check("removed", built+4)
}

func TestGuestDriverListsEachServiceOnceWhileAnotherNamespaceChanges(t *testing.T) {
	guest.Need(t)
	open := func(services int) (d *Driver, want []Service) {
		labtest.Must(t, labtest.Namespace(t).Do(func() (err error) {
			d, err = New()
			return err
		}))
		t.Cleanup(func() { labtest.Must(t, d.Apply(context.Background(), nil), d.Close()) })
		for i := range uint32(services) {
			want = append(want, Service{Mark: FirstMark + i})
		}
		return d, want
	}
	ours, want := open(150)
	theirs, churn := open(20)
	labtest.Must(t, ours.Apply(t.Context(), want))

	ctx, stop := context.WithCancel(t.Context())
	var other sync.WaitGroup
	defer other.Wait()
	defer stop()
	other.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			if err := theirs.Apply(context.Background(), churn[:i%2*len(churn)]); err != nil {
				t.Error(err)
			}
		}
	})
	for range 40 {
		if stats, err := ours.Stats(ctx); err != nil || len(stats.Services) != len(want) {
			t.Errorf("%d services, want %d: %v", len(stats.Services), len(want), err)
		}
	}
}
