package store

import (
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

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
		var slots snapshot.Slots
		labtest.Must(t, slots.UnmarshalText(slotsText.FindSubmatch(match)[1]))
		columns, err := json.Marshal([][]uint16{slots.Current, slots.Previous})
		labtest.Must(t, err)
		changed, err := json.Marshal(slots.Changed)
		labtest.Must(t, err)
		return slices.Concat([]byte(`"slots":`), columns, []byte(`,"changed":`), changed)
	})
}

func TestConductorCarriesOnFromEarlierReleases(t *testing.T) {
	labtest.EachStoredState(t, func(t *testing.T, dir string) {
		stored, directory := readStored(t, dir, "conductor.json"), NewDirectory(dir, slog.New(slog.NewTextHandler(t.Output(), nil)))
		state, err := directory.Load(t.Context())
		if err != nil || state == nil {
			t.Fatalf("the state is not opened: %v", err)
		}
		labtest.Must(t, directory.Save(t.Context(), state))
		labtest.Keeps(t, unpacked(t, stored), unpacked(t, readStored(t, dir, "conductor.json")))

		s := state.Snapshot
		in := decide.Inputs{Config: state.Config, Overrides: s.Overrides, Probers: s.Probers, Redirectors: map[string]decide.Redirector{}}
		for _, a := range state.Agents {
			if slices.Contains(a.Roles, site.RoleBackend) {
				in.Redirectors[a.Name] = decide.Redirector{}
			}
		}
		if next := decide.Next(s, in, s.Created); next != s {
			t.Errorf("before any agent has reported, the conductor would publish: %s", next.Reason)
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
			if got, err := finder.Find(flow); err != nil || got != want.Destination {
				t.Errorf("%s goes to %+v (%v), and went to %+v", want.Flow, got, err, want.Destination)
			}
		}
	})
}
