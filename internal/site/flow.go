package site

import (
	"fmt"
	"net/netip"
	"strings"
)

// ParseFlow reads "SRC:PORT VIP:PORT[/udp]".
func ParseFlow(text string) (Flow, error) {
	fields := strings.Fields(text)
	if len(fields) != 2 {
		return Flow{}, fmt.Errorf("%q is not a flow; write SRC:PORT VIP:PORT[/udp]", text)
	}
	flow := Flow{Protocol: TCP}
	vip, protocol, hasProtocol := strings.Cut(fields[1], "/")
	if hasProtocol {
		if flow.Protocol = Protocol(strings.ToLower(protocol)); flow.Protocol != TCP && flow.Protocol != UDP {
			return Flow{}, fmt.Errorf("protocol %q is neither tcp nor udp", protocol)
		}
	}
	var err error
	if flow.Client, err = parseEndpoint(fields[0]); err != nil {
		return Flow{}, err
	}
	if flow.VIP, err = parseEndpoint(vip); err != nil {
		return Flow{}, err
	}
	if flow.Client.Addr().Is4() != flow.VIP.Addr().Is4() {
		return Flow{}, fmt.Errorf("%v and %v are of different address families", flow.Client.Addr(), flow.VIP.Addr())
	}
	return flow, nil
}

// parseEndpoint also takes the IPv4-mapped form in which dual-stack servers log their clients.
func parseEndpoint(text string) (netip.AddrPort, error) {
	p, err := netip.ParseAddrPort(text)
	if err != nil {
		return p, fmt.Errorf("%q is not an address and port, such as 192.0.2.1:80 or [2001:db8::1]:80", text)
	}
	return netip.AddrPortFrom(p.Addr().Unmap(), p.Port()), nil
}

func (f Flow) String() string { return fmt.Sprintf("%v %v/%s", f.Client, f.VIP, f.Protocol) }
