package snapshot

import (
	"bytes"
	"cmp"
	"compress/flate"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"fairlead/internal/site"
	"fairlead/internal/table"
)

// Slots is an adaptive table. Snapshots share it for as long as it stays the same, so it is never changed.
type Slots struct {
	// Current and Previous hold an index into the service's Backends, or table.None, for each bucket.
	Current, Previous []uint16
	// Changed is the snapshot in which a backend last entered each bucket or changed slots in it.
	Changed []uint64

	once sync.Once
	text []byte
}

// Equal reports whether two tables, either of which may be nil, are the same.
func (s *Slots) Equal(o *Slots) bool {
	return s == o || (s != nil && o != nil &&
		slices.Equal(s.Current, o.Current) && slices.Equal(s.Previous, o.Previous) && slices.Equal(s.Changed, o.Changed))
}

// MarshalText returns the three columns one after another, little-endian, deflated and in base64.
func (s *Slots) MarshalText() ([]byte, error) {
	s.once.Do(func() {
		var packed bytes.Buffer
		// None of these fails with a valid level and a buffer.
		w, _ := flate.NewWriter(&packed, flate.BestSpeed)
		_ = binary.Write(w, binary.LittleEndian, s.Current)
		_ = binary.Write(w, binary.LittleEndian, s.Previous)
		_ = binary.Write(w, binary.LittleEndian, s.Changed)
		_ = w.Close()
		s.text = base64.StdEncoding.AppendEncode(nil, packed.Bytes())
	})
	return s.text, nil
}

// UnmarshalText only keeps the text. A few bytes of it can stand for megabytes, so it is not unpacked until the sizes
// of all the snapshot's tables have been checked.
func (s *Slots) UnmarshalText(text []byte) error {
	s.once.Do(func() { s.text = bytes.Clone(text) })
	return nil
}

// unpack makes the columns from the text, unless they are there.
func (s *Slots) unpack(buckets int) error {
	if s.Current != nil {
		return nil
	}
	r := flate.NewReader(base64.NewDecoder(base64.StdEncoding, bytes.NewReader(s.text)))
	s.Current, s.Previous, s.Changed = make([]uint16, buckets), make([]uint16, buckets), make([]uint64, buckets)
	err := cmp.Or(
		binary.Read(r, binary.LittleEndian, s.Current),
		binary.Read(r, binary.LittleEndian, s.Previous),
		binary.Read(r, binary.LittleEndian, s.Changed))
	if err != nil {
		return fmt.Errorf("unpack its table of %d buckets: %w", buckets, err)
	}
	if _, err := io.ReadFull(r, make([]byte, 1)); !errors.Is(err, io.EOF) {
		return fmt.Errorf("its table does not end after %d buckets", buckets)
	}
	return nil
}

func (s *Slots) validate(svc *Service) error {
	switch {
	case (s != nil) != (svc.Table == site.Adaptive):
		return errors.New("its table is of the wrong kind")
	case s == nil:
		return nil
	}
	if err := (site.Service{Frontend: svc.Frontend}).CheckKey("buckets"); err != nil {
		return err
	}
	if err := s.unpack(svc.Buckets); err != nil {
		return err
	}
	stray := func(backend uint16) bool { return backend != table.None && int(backend) >= len(svc.Backends) }
	if slices.ContainsFunc(s.Current, stray) || slices.ContainsFunc(s.Previous, stray) {
		return errors.New("its table names a backend that it does not have")
	}
	return nil
}
