package snapshot

import (
	"bytes"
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

// bucketSize is the length of a bucket before compression.
const bucketSize = 2 + 2 + 8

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

// UnmarshalText reads what MarshalText wrote.
func (s *Slots) UnmarshalText(text []byte) error {
	packed := base64.NewDecoder(base64.StdEncoding, bytes.NewReader(text))
	data, err := io.ReadAll(io.LimitReader(flate.NewReader(packed), site.MaxBuckets*bucketSize+1))
	if err != nil {
		return fmt.Errorf("unpack a table: %w", err)
	}
	if len(data)%bucketSize != 0 {
		return errors.New("a table is cut short or too large")
	}
	n, r := len(data)/bucketSize, bytes.NewReader(data)
	s.Current, s.Previous, s.Changed = make([]uint16, n), make([]uint16, n), make([]uint64, n)
	return errors.Join(
		binary.Read(r, binary.LittleEndian, s.Current),
		binary.Read(r, binary.LittleEndian, s.Previous),
		binary.Read(r, binary.LittleEndian, s.Changed))
}

func (s *Slots) validate(svc *Service) error {
	switch {
	case (s != nil) != (svc.Table == site.Adaptive):
		return errors.New("its table is of the wrong kind")
	case s == nil:
		return nil
	case len(s.Current) != svc.Buckets || svc.Buckets == 0 || svc.Buckets&(svc.Buckets-1) != 0:
		return fmt.Errorf("its table has %d buckets, where it should have %d, a power of two", len(s.Current), svc.Buckets)
	}
	stray := func(backend uint16) bool { return backend != table.None && int(backend) >= len(svc.Backends) }
	if slices.ContainsFunc(s.Current, stray) || slices.ContainsFunc(s.Previous, stray) {
		return errors.New("its table names a backend that it does not have")
	}
	return nil
}
