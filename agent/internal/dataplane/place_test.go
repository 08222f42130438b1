package dataplane

import (
	"errors"
	"testing"

	"fairlead/internal/site"
)

var errBroken = errors.New("broken")

func TestServiceRunsOnTheOtherEngineIfItCan(t *testing.T) {
	maglev := site.Frontend{Engine: site.XDP, Table: site.Maglev, Encap: site.FOU}
	adaptive := site.Frontend{Engine: site.XDP, Table: site.Adaptive, Encap: site.GUE}
	noXDP := map[site.Engine]error{site.XDP: errBroken}
	if got := place(&maglev, nil); got != (Outcome{Engine: site.XDP}) {
		t.Errorf("with both engines: %+v", got)
	}
	if got := place(&maglev, noXDP); !got.forwardsOn(site.IPVS) || got.Note == "" {
		t.Errorf("maglev without XDP: %+v", got)
	}
	if got := place(&adaptive, noXDP); !errors.Is(got.Err, errBroken) {
		t.Errorf("adaptive without XDP: %+v", got)
	}
}

func TestFailedUpdateKeepsWhatStillForwards(t *testing.T) {
	onIPVS, onXDP := Outcome{Engine: site.IPVS}, Outcome{Engine: site.XDP}
	for name, c := range map[string]struct {
		last   Outcome
		failed failures
		want   site.Engine
	}{
		"the engine cannot be updated": {onIPVS, failures{all: errBroken}, site.IPVS},
		"the engine is lost":           {onIPVS, failures{all: errBroken, lost: true}, ""},
		"the service is refused":       {onIPVS, failures{byService: map[string]error{"web": errBroken}}, ""},
		"it never ran":                 {Outcome{}, failures{all: errBroken}, ""},
		"a move to it fails":           {onXDP, failures{all: errBroken}, site.XDP},
	} {
		got := settle("web", onIPVS, c.last, map[site.Engine]failures{site.IPVS: c.failed})
		if (c.want == "") != (got.Err != nil) || (c.want != "" && got.Engine != c.want) {
			t.Errorf("%s: %+v, want it on %q", name, got, c.want)
		}
	}
}
