package localvip

import (
	"math"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"fairlead/internal/host/rtnl"
)

// AddressMetric marks an address as ours. It has no other effect, as the address has no prefix route. IPv6 addresses have
// no label, and older iproute2 cannot set their protocol. The netlink library knows no metric, hence the requests below.
const AddressMetric = 0x464c42

type address struct{ ours, deprecated bool }

func listAddresses() (map[netip.Addr]address, error) {
	req := nl.NewNetlinkRequest(unix.RTM_GETADDR, unix.NLM_F_DUMP)
	req.AddData(nl.NewIfAddrmsg(unix.AF_INET6))
	messages, err := req.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWADDR)
	if err != nil {
		return nil, err
	}
	found := map[netip.Addr]address{}
	for _, m := range messages {
		header := nl.DeserializeIfAddrmsg(m)
		attrs, err := nl.ParseRouteAttrAsMap(m[header.Len():])
		if err != nil {
			return nil, err
		}
		addr, _ := netip.AddrFromSlice(attrs[unix.IFA_ADDRESS].Value)
		metric := attrs[unix.IFA_RT_PRIORITY].Value
		if !found[addr].ours {
			found[addr] = address{
				ours:       header.Index == rtnl.Loopback && len(metric) == 4 && nl.NativeEndian().Uint32(metric) == AddressMetric,
				deprecated: header.Flags&unix.IFA_F_DEPRECATED != 0,
			}
		}
	}
	return found, nil
}

func addressRequest(kind, flags int, vip netip.Addr) *nl.NetlinkRequest {
	req := nl.NewNetlinkRequest(kind, flags|unix.NLM_F_ACK)
	header := nl.NewIfAddrmsg(unix.AF_INET6)
	header.Index, header.Prefixlen = rtnl.Loopback, 128
	req.AddData(header)
	req.AddData(nl.NewRtAttr(unix.IFA_LOCAL, vip.AsSlice()))
	return req
}

func putAddress(vip netip.Addr) error {
	req := addressRequest(unix.RTM_NEWADDR, unix.NLM_F_CREATE|unix.NLM_F_REPLACE, vip)
	// With no preferred lifetime the address is deprecated, and source selection passes it over.
	lifetimes := nl.IfaCacheInfo{IfaCacheinfo: unix.IfaCacheinfo{Valid: math.MaxUint32}}
	req.AddData(nl.NewRtAttr(unix.IFA_CACHEINFO, lifetimes.Serialize()))
	req.AddData(nl.NewRtAttr(unix.IFA_FLAGS, nl.Uint32Attr(unix.IFA_F_NODAD|unix.IFA_F_NOPREFIXROUTE)))
	req.AddData(nl.NewRtAttr(unix.IFA_RT_PRIORITY, nl.Uint32Attr(AddressMetric)))
	_, err := req.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

func deleteAddress(vip netip.Addr) error {
	_, err := addressRequest(unix.RTM_DELADDR, 0, vip).Execute(unix.NETLINK_ROUTE, 0)
	return err
}
