package stock

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fairlead/internal/site"
)

// port is a FOU receiver. Ours are bound to the backend's address, which keeps them off the VIPs, and tells them
// from one that the operator opened on all addresses.
type port struct {
	at       netip.AddrPort
	protocol uint8
}

func portsAt(local netip.Addr, ports site.TunnelPorts) []port {
	return []port{
		{netip.AddrPortFrom(local, ports.FOU4), unix.IPPROTO_IPIP},
		{netip.AddrPortFrom(local, ports.FOU6), unix.IPPROTO_IPV6},
	}
}

func (p Plan) ports() []port {
	var ports []port
	for _, local := range p.Addresses {
		ports = append(ports, portsAt(local, p.Tunnel.Ports)...)
	}
	return ports
}

func (p port) family() int {
	if p.at.Addr().Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// servedBy reports whether an open port already does p's job.
func (p port) servedBy(f netlink.Fou) bool {
	local, bound := netipx.FromStdIP(f.Local)
	return f.Family == p.family() && f.Port == int(p.at.Port()) && f.Protocol == int(p.protocol) &&
		f.EncapType == netlink.FOU_ENCAP_DIRECT && (!bound || local.IsUnspecified() || local == p.at.Addr())
}

// request opens or closes the port. The library's own calls ignore the local address.
func (p port) request(command uint8) error {
	id, err := netlink.FouFamilyId()
	if err != nil {
		return err
	}
	local := netlink.FOU_ATTR_LOCAL_V6
	if p.at.Addr().Is4() {
		local = netlink.FOU_ATTR_LOCAL_V4
	}
	req := nl.NewNetlinkRequest(id, unix.NLM_F_ACK)
	req.AddData(&nl.Genlmsg{Command: command, Version: 1})
	req.AddData(nl.NewRtAttr(netlink.FOU_ATTR_AF, nl.Uint8Attr(uint8(p.family()))))
	req.AddData(nl.NewRtAttr(netlink.FOU_ATTR_PORT, binary.BigEndian.AppendUint16(nil, p.at.Port())))
	req.AddData(nl.NewRtAttr(netlink.FOU_ATTR_TYPE, nl.Uint8Attr(netlink.FOU_ENCAP_DIRECT)))
	req.AddData(nl.NewRtAttr(netlink.FOU_ATTR_IPPROTO, nl.Uint8Attr(p.protocol)))
	req.AddData(nl.NewRtAttr(local, p.at.Addr().AsSlice()))
	_, err = req.Execute(unix.NETLINK_GENERIC, 0)
	return err
}

func (s *session) openPort(p port) error {
	open, err := netlink.FouList(p.family())
	if err != nil {
		return fmt.Errorf("list FOU ports: %w", err)
	}
	for _, f := range open {
		if p.servedBy(f) {
			return nil
		}
	}
	switch err := s.count(p.request(netlink.FOU_CMD_ADD)); {
	case errors.Is(err, unix.EADDRINUSE):
		return fmt.Errorf("open FOU port %s: %w; free it, or change tunnel.ports", p.at, err)
	case err != nil:
		return fmt.Errorf("open FOU port %s: %w", p.at, err)
	}
	return nil
}

func (s *session) closePort(p port) error {
	// The kernel answers EINVAL for a port that is not open, and ENOENT when it has no FOU.
	if err := s.count(p.request(netlink.FOU_CMD_DEL)); err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("close FOU port %s: %w", p.at, err)
	}
	return nil
}
