package testpacket

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	nfnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"fairlead/internal/host/nft"
)

// Tracer follows packets through netfilter, one at a time. It is not safe for concurrent use.
type Tracer struct {
	Tag Tag
	// Generation is that of the host's rules once the Tracer's own were among them.
	Generation uint32

	injector *Injector
	name     string
	table    *nft.Owned
	events   *nfnetlink.Conn
	rules    ruleCache
}

// NewTracer adds a table to nftables, which goes with Close or with this process.
//
// Packets that are not held get the address in own of their family as their source, just before IPVS takes them, so that
// their answers come back here. They cannot arrive with it, since the kernel drops what seems to come from the host itself.
func NewTracer(injector *Injector, tag Tag, own ...netip.Addr) (_ *Tracer, err error) {
	t := &Tracer{Tag: tag, injector: injector}
	t.name = fmt.Sprintf("%s-test-%x", ourTables, tag[:3])
	defer func() {
		if err != nil {
			err = errors.Join(fmt.Errorf("trace packets in nftables: %w", err), t.Close())
		}
	}()
	if t.events, err = nfnetlink.Dial(unix.NETLINK_NETFILTER, nil); err != nil {
		return nil, err
	}
	if err = errors.Join(t.events.SetReadBuffer(bufferSize), t.events.JoinGroup(unix.NFNLGRP_NFTRACE)); err != nil {
		return nil, err
	}
	t.table = nft.NewOwned(t.name)
	if err = t.table.Apply(stepsTable(t.Tag, own)); err != nil {
		return nil, err
	}
	t.Generation, err = nft.Generation()
	return t, err
}

// Close removes the table.
func (t *Tracer) Close() error {
	err := t.table.Close()
	if t.events != nil {
		err = errors.Join(err, t.events.Close())
	}
	return err
}

// Trail is what became of a packet.
type Trail struct {
	// Reached is its last step.
	Reached Step
	// IPv6 says that it, or the tunnel packet around it, was of that family there.
	IPv6 bool
	// To is where its tunnel leads, once it is Sent.
	To netip.Addr
	// Drop is nil unless nftables dropped it. Legacy iptables leaves no trace.
	Drop *Drop

	events []event
}

// Drop says where nftables dropped a packet.
type Drop struct {
	Family nftables.TableFamily
	// Chain is the one that dropped it, by its policy if Rule is 0.
	Table, Chain string
	Rule         uint64
	// Passed lists the chains of that table that it went through.
	Passed []string
}

// Ours reports whether the drop is one of Fairlead's own, as of a packet for a service with no backend.
func (d *Drop) Ours() bool { return isOurs(d.Table, d.Chain) }

const ourTables = "fairlead"

func isOurs(table, chain string) bool {
	return strings.HasPrefix(table, ourTables) || strings.HasPrefix(chain, "FL-")
}

// TableName returns the table as the program nft names it, such as "inet filter".
func (d *Drop) TableName() string {
	families := map[nftables.TableFamily]string{nftables.TableFamilyINet: "inet", nftables.TableFamilyIPv4: "ip", nftables.TableFamilyIPv6: "ip6"}
	return families[d.Family] + " " + d.Table
}

func (d *Drop) String() string {
	what := "the policy"
	if d.Rule != 0 {
		what = fmt.Sprintf("the rule with handle %d", d.Rule)
	}
	return fmt.Sprintf("%s of chain %s in table %s", what, d.Chain, d.TableName())
}

// Follow has the host receive data, and follows p, which is that packet or lies inside it. The kernel
// has usually dealt with it when the injection returns, so patience runs out only for a packet that vanishes.
func (t *Tracer) Follow(a Arrival, p Packet, data []byte, patience time.Duration) (trail Trail, err error) {
	if err := t.injector.Receive(a, data); err != nil {
		return trail, err
	}
	ports := slices.Concat(nl.BEUint16Attr(p.Client.Port()), nl.BEUint16Attr(p.VIP.Port()))
	for trail.Drop == nil && !trail.Reached.isLast() {
		events, err := t.read(patience)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			break
		} else if err != nil {
			return trail, fmt.Errorf("read the trace: %w", err)
		}
		for _, e := range events {
			trail.add(e, t.name, ports)
		}
	}
	return trail, nil
}

// add takes the next event, which may be about another packet: an earlier one, or one that someone else is tracing.
func (trail *Trail) add(e event, ownTable string, ports []byte) {
	isStep := e.table == ownTable && e.rule != 0
	switch {
	case trail.Drop != nil || trail.Reached.isLast():
	case trail.Reached == Nowhere && (!isStep || Step(e.chain) != Arrived || !bytes.HasPrefix(e.transport, ports)):
	case isStep:
		trail.Reached, trail.IPv6, trail.events = Step(e.chain), destination(e.network).Is6(), []event{e}
		if trail.Reached == Sent {
			trail.To = destination(e.network)
		}
	case e.id == trail.events[0].id && e.table != ownTable:
		trail.events = append(trail.events, e)
		if e.verdict.Kind == expr.VerdictDrop {
			trail.Drop = &Drop{Family: e.family, Table: e.table, Chain: e.chain, Rule: e.rule}
			for _, before := range trail.inDroppingTable() {
				trail.Drop.Passed = append(trail.Drop.Passed, before.chain)
			}
		}
	}
}

// inDroppingTable returns the events since the last step that are of the table which dropped the packet.
func (trail *Trail) inDroppingTable() []event {
	return slices.DeleteFunc(slices.Clone(trail.events), func(e event) bool { return e.family != trail.Drop.Family || e.table != trail.Drop.Table })
}

func destination(header []byte) netip.Addr {
	switch {
	case len(header) >= ipv6.HeaderLen && header[0]>>4 == 6:
		return netip.AddrFrom16([16]byte(header[24:]))
	case len(header) >= ipv4.HeaderLen:
		return netip.AddrFrom4([4]byte(header[16:]))
	}
	return netip.Addr{}
}

// event says that a rule matched a packet, or that the packet came to the end of a chain.
type event struct {
	// id stands for the packet, but changes on its way.
	id           uint32
	family       nftables.TableFamily
	table, chain string
	// rule is 0 at the end of a chain. The event's own type does not tell: Linux 6.12 calls that a rule too.
	rule    uint64
	verdict expr.Verdict
	// The headers come only with the first event of each base chain.
	network, transport []byte
}

// read parses the events itself, since the library has no word for them.
func (t *Tracer) read(patience time.Duration) (events []event, err error) {
	if err := t.events.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return nil, err
	}
	messages, err := t.events.Receive()
	for _, m := range messages {
		attributes, err := nfnetlink.NewAttributeDecoder(m.Data[nl.SizeofNfgenmsg:])
		if err != nil {
			return nil, err
		}
		attributes.ByteOrder = binary.BigEndian
		e := event{family: nftables.TableFamily(m.Data[0]), verdict: expr.Verdict{Kind: expr.VerdictContinue}}
		for attributes.Next() {
			e.take(attributes)
		}
		if err := attributes.Err(); err != nil {
			return nil, err
		}
		events = append(events, e)
	}
	return events, err
}

func (e *event) take(a *nfnetlink.AttributeDecoder) {
	switch a.Type() {
	case unix.NFTA_TRACE_ID:
		e.id = a.Uint32()
	case unix.NFTA_TRACE_TABLE:
		e.table = a.String()
	case unix.NFTA_TRACE_CHAIN:
		e.chain = a.String()
	case unix.NFTA_TRACE_RULE_HANDLE:
		e.rule = a.Uint64()
	case unix.NFTA_TRACE_NETWORK_HEADER:
		e.network = a.Bytes()
	case unix.NFTA_TRACE_TRANSPORT_HEADER:
		e.transport = a.Bytes()
	case unix.NFTA_TRACE_POLICY:
		e.verdict.Kind = expr.VerdictKind(a.Uint32())
	case unix.NFTA_TRACE_VERDICT:
		a.Nested(func(verdict *nfnetlink.AttributeDecoder) error {
			for verdict.Next() {
				switch verdict.Type() {
				case unix.NFTA_VERDICT_CODE:
					e.verdict.Kind = expr.VerdictKind(verdict.Int32())
				case unix.NFTA_VERDICT_CHAIN:
					e.verdict.Chain = verdict.String()
				}
			}
			return nil
		})
	}
}
