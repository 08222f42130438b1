package dir

import (
	"bytes"
	"compress/flate"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"fairlead/internal/decide"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

func readStored(t *testing.T, dir, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(dir, name))
	labtest.Must(t, err)
	return data
}

var slotsText = regexp.MustCompile(`"slots":"([^"]*)"`)

// unpacked spells out the adaptive tables in a file, since another Go may compress the same table otherwise.
func unpacked(t *testing.T, data []byte) []byte {
	t.Helper()
	return slotsText.ReplaceAllFunc(data, func(match []byte) []byte {
		packed := base64.NewDecoder(base64.StdEncoding, bytes.NewReader(slotsText.FindSubmatch(match)[1]))
		columns, err := io.ReadAll(flate.NewReader(packed))
		labtest.Must(t, err)
		return fmt.Appendf(nil, `"slots":"%x"`, columns)
	})
}

func TestConductorCarriesOnFromEarlierReleases(t *testing.T) {
	labtest.EachStoredState(t, func(t *testing.T, dir string) {
		stored, directory := readStored(t, dir, "conductor.json"), New(dir, slog.New(slog.NewTextHandler(t.Output(), nil)))
		_, resign, err := directory.Lead(t.Context(), "")
		labtest.Must(t, err)
		defer resign()
		state, err := directory.Load(t.Context())
		if err != nil || state == nil {
			t.Fatalf("the state is not opened: %v", err)
		}
		labtest.Must(t, directory.Save(t.Context(), state))
		labtest.Keeps(t, unpacked(t, stored), unpacked(t, readStored(t, dir, "conductor.json")))

		s, now := state.Snapshot, state.Snapshot.Created
		conductor := decide.State{Inputs: decide.Inputs{Probers: s.Probers, Term: decide.Term{AgentTimeout: time.Minute}}}
		labtest.Must(t, conductor.Resume(&state.Intent, s, now))
		conductor.Observe(decide.NewRoster(state.Agents, now).Call(&conductor, now))
		conductor.Step(now)
		// All that the next snapshot may add is what the release did not publish.
		want := *s
		want.Site, want.Intent = s.SiteName(), &state.Intent
		if !conductor.Snapshot.Equal(&want) {
			t.Errorf("before any agent has reported, the conductor would publish: %s", conductor.Snapshot.Reason)
		}
	})
}

func TestSnapshotsOfEarlierReleasesSendFlowsWhereTheyDid(t *testing.T) {
	labtest.EachStoredState(t, func(t *testing.T, dir string) {
		stored := readStored(t, dir, snapshot.File)
		s, err := snapshot.Decode(stored)
		labtest.Must(t, err)
		written, err := s.Encode()
		labtest.Must(t, err)
		labtest.Keeps(t, unpacked(t, stored), unpacked(t, written))

		finder := snapshot.NewFinder(s)
		for line := range strings.Lines(string(readStored(t, dir, "lookup.jsonl"))) {
			var want struct {
				Flow string
				snapshot.Destination
			}
			labtest.Must(t, json.Unmarshal([]byte(line), &want))
			flow, err := site.ParseFlow(want.Flow)
			labtest.Must(t, err)
			got, err := finder.Find(flow)
			got.Holders = nil // format 1 had only the first
			if err != nil || !reflect.DeepEqual(got, want.Destination) {
				t.Errorf("%s goes to %+v (%v), and went to %+v", want.Flow, got, err, want.Destination)
			}
		}
	})
}
