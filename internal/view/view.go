// Package view sends an agent its part of a snapshot, and after the first time only what has changed. It does no I/O.
//
// A view travels as pieces of JSON: one for each service, and the rest of the snapshot cut where its content says. A
// change keeps runs of the pieces that the agent has, and brings the others.
package view

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"fairlead/internal/envelope"
	"fairlead/internal/snapshot"
)

// View is a snapshot as one agent has it.
type View struct {
	*snapshot.Snapshot
	// pieces is nil for a snapshot that came whole, so that no change can be applied to it.
	pieces *Pieces
}

// Whole returns the view of a snapshot that did not come in pieces, or nil for none.
func Whole(s *snapshot.Snapshot) *View {
	if s == nil {
		return nil
	}
	return &View{Snapshot: s}
}

// Checksum names the view's content, whatever its snapshot's ID. It is empty for one that came whole.
func (v *View) Checksum() string {
	if v == nil || v.pieces == nil {
		return ""
	}
	return v.pieces.Checksum()
}

// Held returns the view's snapshot, or nil if there is no view.
func (v *View) Held() *snapshot.Snapshot {
	if v == nil {
		return nil
	}
	return v.Snapshot
}

// Piece is a part of a view's JSON.
type Piece struct {
	Text string
	sum  sum
}

type sum [16]byte

// NewPiece returns the piece with this text.
func NewPiece(text string) Piece {
	full := sha256.Sum256([]byte(text))
	return Piece{text, sum(full[:])}
}

// Pieces are the content of a view. Those of Site add up to the snapshot without its summary and its services.
type Pieces struct{ Site, Services []Piece }

// Checksum is that of the view which has these pieces.
func (p *Pieces) Checksum() string { return p.outline().checksum() }

// outline is Pieces without their text.
type outline struct{ site, services []sum }

func (p *Pieces) outline() outline { return outline{sums(p.Site), sums(p.Services)} }

func sums(pieces []Piece) []sum {
	all := make([]sum, len(pieces))
	for i, p := range pieces {
		all[i] = p.sum
	}
	return all
}

func (o outline) checksum() string {
	hash := sha256.New()
	for _, list := range [][]sum{o.site, o.services} {
		for _, s := range list {
			hash.Write(s[:])
		}
	}
	return hex.EncodeToString(hash.Sum(nil)[:len(sum{})])
}

// Assemble returns the view that has these pieces: a backend's, or with no name the whole site's. It takes from old, which
// may be nil, whatever has not changed.
func Assemble(summary snapshot.Summary, backend string, pieces *Pieces, old *View) (*View, error) {
	s, err := decodeSite(pieces.Site, old)
	if err != nil {
		return nil, fmt.Errorf("the view is %w: %w", envelope.ErrDamaged, err)
	}
	s.ID, s.Created, s.Reason, s.ViewOf = summary.ID, summary.Created, summary.Reason, backend

	known := map[sum]*snapshot.Service{}
	if old != nil && old.pieces != nil {
		for i, p := range old.pieces.Services {
			known[p.sum] = &old.Services[i]
		}
	}
	s.Services = make([]snapshot.Service, len(pieces.Services))
	for i, p := range pieces.Services {
		if svc := known[p.sum]; svc != nil {
			s.Services[i] = *svc
		} else if err := json.Unmarshal([]byte(p.Text), &s.Services[i]); err != nil {
			return nil, fmt.Errorf("the view is %w: %w", envelope.ErrDamaged, err)
		}
	}
	if err := s.Validate(); err != nil {
		return nil, err
	}
	return &View{s, pieces}, nil
}

// decodeSite returns a new snapshot with what these pieces say. A whole site's hold its intent, which few snapshots change.
func decodeSite(pieces []Piece, old *View) (*snapshot.Snapshot, error) {
	if old != nil && old.pieces != nil && slices.Equal(sums(pieces), sums(old.pieces.Site)) {
		return new(*old.Snapshot), nil
	}
	var text strings.Builder
	for _, p := range pieces {
		text.WriteString(p.Text)
	}
	s := &snapshot.Snapshot{}
	return s, json.Unmarshal([]byte(text.String()), s)
}
