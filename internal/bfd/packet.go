package bfd

import (
	"encoding/binary"
	"errors"
	"time"
)

// State is the state of one end of a session. The values are those on the wire.
type State uint8

// The states.
const (
	AdminDown State = iota
	Down
	Init
	Up
)

func (s State) String() string { return [...]string{"admin-down", "down", "init", "up"}[s] }

// diagnostic says why an end last left Up.
type diagnostic uint8

const (
	noDiagnostic     diagnostic = 0
	detectionExpired diagnostic = 1
	neighbourIsDown  diagnostic = 3
	turnedOff        diagnostic = 7
)

// packet is a control packet (RFC 5880, section 4.1).
type packet struct {
	diagnostic          diagnostic
	state               State
	poll, final, demand bool
	multiplier          uint8
	// mine and yours are the discriminators of the sender and of the receiver.
	mine, yours uint32
	// tx is how often the sender would like to send. It can take control packets every rx, and echoes every echoRx.
	tx, rx, echoRx time.Duration
}

const (
	version    = 1
	packetSize = 24

	pollBit       = 0x20
	finalBit      = 0x10
	authBit       = 0x04
	demandBit     = 0x02
	multipointBit = 0x01
)

var (
	errMalformed     = errors.New("the peer's packets are malformed")
	errVersion       = errors.New("the peer's packets are not of BFD version 1")
	errAuthenticated = errors.New("the peer uses BFD authentication, which is not supported; turn it off for this host")
)

// parse makes the checks of section 6.8.6 that need no session.
func parse(data []byte) (packet, error) {
	if len(data) < packetSize {
		return packet{}, errMalformed
	}
	word := func(at int) uint32 { return binary.BigEndian.Uint32(data[at:]) }
	interval := func(at int) time.Duration { return time.Duration(word(at)) * time.Microsecond }
	flags, length := data[1], int(data[3])
	p := packet{
		diagnostic: diagnostic(data[0] & 0x1f), state: State(flags >> 6),
		poll: flags&pollBit != 0, final: flags&finalBit != 0, demand: flags&demandBit != 0,
		multiplier: data[2], mine: word(4), yours: word(8), tx: interval(12), rx: interval(16), echoRx: interval(20),
	}
	switch {
	case data[0]>>5 != version:
		return packet{}, errVersion
	case length < packetSize, length > len(data), p.multiplier == 0, flags&multipointBit != 0, p.mine == 0:
		return packet{}, errMalformed
	case p.yours == 0 && p.state != Down && p.state != AdminDown:
		return packet{}, errMalformed
	case flags&authBit != 0:
		return packet{}, errAuthenticated
	}
	return p, nil
}

// appendTo leaves the bit "control plane independent" clear, since BFD ends with the process.
func (p packet) appendTo(data []byte) []byte {
	flags := byte(p.state) << 6
	if p.poll {
		flags |= pollBit
	}
	if p.final {
		flags |= finalBit
	}
	if p.demand {
		flags |= demandBit
	}
	data = append(data, version<<5|byte(p.diagnostic), flags, p.multiplier, packetSize)
	data = binary.BigEndian.AppendUint32(data, p.mine)
	data = binary.BigEndian.AppendUint32(data, p.yours)
	for _, interval := range [...]time.Duration{p.tx, p.rx, p.echoRx} {
		data = binary.BigEndian.AppendUint32(data, uint32(interval.Microseconds()))
	}
	return data
}
