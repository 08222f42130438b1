package failover

import (
	"encoding/binary"
	"hash/crc32"
	"maps"
	"slices"
)

// Answer is what a backend's redirector tells a balancer that probes it. All zeros say only that the host is there.
//
// It has the number of the backend's snapshot in eight bytes, a byte of flags, a count, two spare bytes, and then for each
// service that is out the CRC-32 of its name, with the Standing in place of the two lowest bits. Numbers are big-endian.
type Answer [128]byte

const (
	flagsAt, countAt, servicesAt = 8, 9, 12
	mostServices                 = (len(Answer{}) - servicesAt) / 4

	// The flags' lowest bits are a standing in all services.
	standingBits = 3
	coveredFlag  = 4
)

// Standing is what a backend says of itself in a service.
type Standing uint8

// The standings.
const (
	In Standing = iota
	// Failing is a failure that overload or a fault of the check can cause, and so may be common to all backends.
	Failing
	// Stopped says that its application has stopped.
	Stopped
	// Drained says that its drain is done. That is news only to a balancer with an older snapshot.
	Drained
)

// NewAnswer takes the standing in each of a backend's services. If more are out than there is room for, but not all,
// the rest are left to the conductor. covered passes on the backend's report.Receipt.Covered.
func NewAnswer(sequence uint64, covered bool, standings map[string]Standing) (a Answer) {
	binary.BigEndian.PutUint64(a[:], sequence)
	if len(standings) > mostServices {
		a[flagsAt] = byte(slices.Min(slices.Collect(maps.Values(standings))))
	}
	if covered {
		a[flagsAt] |= coveredFlag
	}
	for _, service := range slices.Sorted(maps.Keys(standings)) {
		if n := int(a[countAt]); standings[service] != In && n < mostServices {
			binary.BigEndian.PutUint32(a[servicesAt+4*n:], nameCode(service)|uint32(standings[service]))
			a[countAt]++
		}
	}
	return a
}

func nameCode(service string) uint32 { return crc32.ChecksumIEEE([]byte(service)) &^ standingBits }

func (a *Answer) sequence() uint64 { return binary.BigEndian.Uint64(a[:]) }

func (a *Answer) covered() bool { return a[flagsAt]&coveredFlag != 0 }

func (a *Answer) anyOut() bool { return a[countAt] > 0 }

func (a *Answer) standing(service string) Standing {
	code := nameCode(service)
	for n := range min(int(a[countAt]), mostServices) {
		if word := binary.BigEndian.Uint32(a[servicesAt+4*n:]); word&^standingBits == code {
			return Standing(word & standingBits)
		}
	}
	return Standing(a[flagsAt] & standingBits)
}
