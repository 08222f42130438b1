package ipvs

import (
	"testing"

	"github.com/mqliang/libipvs"

	"fairlead/internal/lab/guest"
	"fairlead/internal/lab/labtest"
)

// deafHandle is a handle whose reader has exited.
type deafHandle struct {
	libipvs.IPVSHandle
	released <-chan struct{}
}

func (h deafHandle) ListServices() ([]*libipvs.Service, error) {
	<-h.released
	return nil, nil
}

func TestGuestHandleThatStopsAnsweringIsReplacedInItsNamespace(t *testing.T) {
	guest.Need(t)
	var d *Driver
	labtest.Must(t, labtest.Namespace(t).Do(func() (err error) {
		d, err = New()
		return err
	}))
	labtest.Must(t, d.kernel.do(change{verb: addService, service: &Service{Mark: FirstMark}}))
	k := d.kernel.(*netlinkKernel)
	k.handle = deafHandle{k.handle, t.Context().Done()}
	if own, _, err := k.list(t.Context()); err != nil || len(own) != 1 {
		t.Errorf("the services are %+v, with the error %v", own, err)
	}
}
