package kubelab

import (
	"context"
	"net/netip"
	"sync"
	"testing"

	"fairlead/internal/lab/labtest"
)

var shared *Cluster

var startShared = sync.OnceValue(func() (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), 3*labtest.Patience)
	defer cancel()
	shared, err = Start(ctx, nil, netip.Addr{})
	return err
})

// Shared returns the one cluster of all tests of a package, whose TestMain must call CloseShared.
func Shared(tb testing.TB) *Cluster {
	tb.Helper()
	Need(tb)
	labtest.Must(tb, startShared())
	return shared
}

// CloseShared stops that cluster, if a test has started it.
func CloseShared() {
	if shared != nil {
		shared.Close()
	}
}
