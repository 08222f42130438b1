package ipvs

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

const (
	// mostEntries bounds the entries that are listed, and the closed flows that are remembered.
	mostEntries = 1 << 16
	// mostWaitedFor bounds the entries of draining backends that a balancer reports for a service.
	mostWaitedFor = 1024
)

// entry is a TCP flow in IPVS's table.
type entry struct {
	flow   site.Flow
	alias  netip.Addr
	closed bool
	// heard is the time of its last packet, to the second.
	heard time.Time
}

// flows is what balancers compare, since an entry outlives a connection that closes through another balancer.
type flows struct {
	// waitedFor has the established entries of draining backends, by service.
	waitedFor map[string][]report.Entry
	// closed has the last packet of each flow that has closed through this balancer. It is never changed.
	closed map[site.Flow]time.Time
}

// next adds a listing. It forgets what closed before forget, since every entry from then has timed out.
func (f flows) next(services []snapshot.Service, entries []entry, forget time.Time) flows {
	next, waiting := flows{map[string][]report.Entry{}, map[site.Flow]time.Time{}}, map[netip.Addr][]entry{}
	for _, e := range entries {
		if e.closed {
			next.closed[e.flow] = e.heard
		} else {
			waiting[e.alias] = append(waiting[e.alias], e)
		}
	}
	for flow, heard := range f.closed {
		if len(next.closed) < mostEntries && heard.After(forget) && next.closed[flow].IsZero() {
			next.closed[flow] = heard
		}
	}
	for i := range services {
		s := &services[i]
		for _, b := range s.Backends {
			if b.Weight > 0 {
				continue
			}
			for _, family := range families(s.Addresses) {
				for _, e := range waiting[aliasIn(family, b.Alias)] {
					if s.Serves(e.flow) && len(next.waitedFor[s.Name]) < mostWaitedFor {
						next.waitedFor[s.Name] = append(next.waitedFor[s.Name], report.Entry{Flow: e.flow, Backend: b.Address, Heard: e.heard})
					}
				}
			}
		}
	}
	return next
}

// readFlows lists the entries, where a drain may come to wait for them and they are few enough.
func (e *Engine) readFlows() error {
	var count uint32
	for _, r := range e.ledger.booked {
		count += r.Active + r.Inactive
	}
	hasStock := func(s snapshot.Service) bool {
		return s.Protocol == site.TCP && slices.ContainsFunc(s.Backends, func(b snapshot.Backend) bool { return b.Agent == "" })
	}
	e.flows.waitedFor = nil
	if count == 0 || count > mostEntries || !slices.ContainsFunc(e.services, hasStock) {
		return nil
	}
	timeouts, err := readTimeouts()
	if err != nil {
		return fmt.Errorf("read IPVS's time-outs: %w", err)
	}
	text, err := os.ReadFile("/proc/thread-self/net/ip_vs_conn")
	if err != nil {
		return err
	}
	now := time.Now()
	e.flows = e.flows.next(e.services, parseEntries(string(text), timeouts, now), now.Add(-timeouts[established]))
	return nil
}

const established = "ESTABLISHED"

// readTimeouts returns the lifetime of an entry after a packet, in each state that says whether its connection is open.
func readTimeouts() (map[string]time.Duration, error) {
	const getConfig, attrEstablished, attrFinWait = 13, 4, 5 // from linux/ip_vs.h
	family, err := netlink.GenlFamilyGet("IPVS")
	if err != nil {
		return nil, err
	}
	request := nl.NewNetlinkRequest(int(family.ID), 0)
	request.AddRawData([]byte{getConfig, 1, 0, 0})
	answers, err := request.Execute(unix.NETLINK_GENERIC, 0)
	if err != nil || len(answers) == 0 {
		return nil, errors.Join(err, unix.ENODATA)
	}
	attributes, err := nl.ParseRouteAttrAsMap(answers[0][nl.SizeofGenlmsg:])
	if err != nil {
		return nil, err
	}
	seconds := func(kind uint16) time.Duration {
		return time.Duration(nl.NativeEndian().Uint32(attributes[kind].Value)) * time.Second
	}
	return map[string]time.Duration{
		established: seconds(attrEstablished), "FIN_WAIT": seconds(attrFinWait), "TIME_WAIT": 2 * time.Minute, "CLOSE": 10 * time.Second,
	}, nil
}

// parseEntries reads lines of: protocol, client, port, VIP, port, destination, port, state, seconds left.
func parseEntries(text string, timeouts map[string]time.Duration, now time.Time) (entries []entry) {
	for line := range strings.Lines(text) {
		f := strings.Fields(line)
		if len(f) < 9 || f[0] != "TCP" || timeouts[f[7]] == 0 {
			continue
		}
		left, _ := strconv.Atoi(f[8]) // the kernel wrote it
		entries = append(entries, entry{
			flow:  site.Flow{Protocol: site.TCP, Client: parseEnd(f[1], f[2]), VIP: parseEnd(f[3], f[4])},
			alias: parseEnd(f[5], f[6]).Addr(), closed: f[7] != established,
			heard: now.Add(time.Duration(left)*time.Second - timeouts[f[7]]),
		})
	}
	return entries
}

// parseEnd reads an address and a port. Ports and IPv4 addresses are hexadecimal numbers.
func parseEnd(address, port string) netip.AddrPort {
	a, _ := netip.ParseAddr(address)
	if n, err := strconv.ParseUint(address, 16, 32); err == nil {
		a = netip.AddrFrom4([4]byte{byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)})
	}
	p, _ := strconv.ParseUint(port, 16, 16)
	return netip.AddrPortFrom(a, uint16(p))
}
