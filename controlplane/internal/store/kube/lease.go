package kube

import (
	"context"
	"errors"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"fairlead/controlplane/internal/store"
	"fairlead/internal/wait"
)

// LeaseTime is how long standbys wait for a silent conductor. It stops acting after two thirds of that.
const LeaseTime = 15 * time.Second

const (
	annotationURL   = prefix + "url"
	annotationPlace = prefix + "seat"
)

// candidate is one attempt to be the active conductor. client-go's own election would bring in its whole clientset.
type candidate struct {
	leases         objects[coordinationv1.Lease, *coordinationv1.Lease]
	name           string
	id, url, place string
	duration       time.Duration
	// inherits lets it take over at once from an earlier process in its place, which cannot be running.
	inherits bool

	// version is that of the Lease since seen. Expiry goes by this clock alone, so clocks need not agree.
	version string
	seen    time.Time
}

func holder(lease *coordinationv1.Lease) string { return ptr.Deref(lease.Spec.HolderIdentity, "") }

// acquire takes the Lease if it is free, and reports whether it did.
func (c *candidate) acquire(ctx context.Context) (bool, error) {
	lease, err := c.leases.get(ctx, c.name)
	if err != nil {
		return false, err
	}
	if c.seen.IsZero() || lease.ResourceVersion != c.version {
		c.version, c.seen = lease.ResourceVersion, time.Now()
	}
	expired := time.Since(c.seen) > time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0))*time.Second
	if who := holder(lease); who != "" && who != c.id && !expired && (!c.inherits || lease.Annotations[annotationPlace] != c.place) {
		return false, nil
	}
	lease.Spec.AcquireTime = new(metav1.NowMicro())
	lease.Spec.LeaseTransitions = new(ptr.Deref(lease.Spec.LeaseTransitions, -1) + 1)
	if err = c.stamp(ctx, lease); raced(err) {
		return false, nil
	}
	return err == nil, err
}

func raced(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }

func (c *candidate) stamp(ctx context.Context, lease *coordinationv1.Lease) error {
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, annotationURL, c.url)
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, annotationPlace, c.place)
	lease.Spec.HolderIdentity, lease.Spec.RenewTime = &c.id, new(metav1.NowMicro())
	lease.Spec.LeaseDurationSeconds = new(int32(c.duration.Round(time.Second) / time.Second))
	return c.leases.put(ctx, lease)
}

// own returns the Lease, or store.ErrDeposed if it is no longer this candidate's.
func (c *candidate) own(ctx context.Context) (*coordinationv1.Lease, error) {
	lease, err := c.leases.get(ctx, c.name)
	if err == nil && holder(lease) != c.id {
		err = store.ErrDeposed
	}
	return lease, err
}

func (c *candidate) renew(ctx context.Context) error {
	lease, err := c.own(ctx)
	if err != nil {
		return err
	}
	return c.stamp(ctx, lease)
}

// keep renews the Lease, which was stamped no earlier than since, until it cannot. It says why.
func (c *candidate) keep(ctx context.Context, since time.Time) error {
	for {
		valid, cancel := context.WithDeadline(ctx, since.Add(c.duration*2/3))
		err := context.DeadlineExceeded
		for err != nil && !errors.Is(err, store.ErrDeposed) && wait.Sleep(valid, c.duration/8) {
			since = time.Now()
			err = c.renew(valid)
		}
		cancel()
		if err != nil {
			return fmt.Errorf("renew the Lease: %w", err)
		}
	}
}

// release frees the Lease, so that a standby need not wait for it to expire.
func (c *candidate) release(ctx context.Context) error {
	lease, err := c.own(ctx)
	if err != nil {
		return err
	}
	lease.Spec.HolderIdentity = nil
	return c.leases.put(ctx, lease)
}
