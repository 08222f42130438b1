package site

import (
	"errors"
	"fmt"
	"net/netip"
)

// The ranges that hold the aliases by which maglev tables know backends.
var (
	AliasRange4 = netip.MustParsePrefix("240.0.0.0/4")
	AliasRange6 = netip.MustParsePrefix("fd46:4c42:fd46:4c42::/96")
)

// reserved is a range that some addresses must stay out of.
type reserved struct {
	prefix netip.Prefix
	what   string
}

var (
	notUnicast = []reserved{
		{netip.MustParsePrefix("0.0.0.0/32"), "the unspecified address"},
		{netip.MustParsePrefix("::/128"), "the unspecified address"},
		{netip.MustParsePrefix("224.0.0.0/4"), "multicast"},
		{netip.MustParsePrefix("ff00::/8"), "multicast"},
		{netip.MustParsePrefix("255.255.255.255/32"), "the broadcast address"},
	}
	notRoutable = append([]reserved{
		{AliasRange4, "reserved for the aliases of backends"},
		{AliasRange6, "reserved for the aliases of backends"},
		{netip.MustParsePrefix("fe80::/10"), "link-local"},
	}, notUnicast...)
)

// Single returns the prefix that holds one address.
func Single(address netip.Addr) netip.Prefix { return netip.PrefixFrom(address, address.BitLen()) }

// CheckPrefix says why a prefix is not a plain one. As with the next two, the error continues a sentence that starts
// with the prefix.
func CheckPrefix(p netip.Prefix) error {
	switch {
	case !p.IsValid():
		return errors.New("is not an address or a prefix")
	case p.Addr().Is4In6():
		return fmt.Errorf("is an IPv4-mapped address; write %v", p.Addr().Unmap())
	case p != p.Masked():
		return fmt.Errorf("has host bits set; write %v for the range or %v for the one address", p.Masked(), p.Addr())
	}
	return nil
}

// CheckUnicast says why a prefix cannot hold the addresses of hosts.
func CheckUnicast(p netip.Prefix) error { return checkOutside(p, notUnicast) }

// CheckRoutable says why a prefix cannot hold VIPs, or the ends of tunnels.
func CheckRoutable(p netip.Prefix) error { return checkOutside(p, notRoutable) }

func checkOutside(p netip.Prefix, ranges []reserved) error {
	if err := CheckPrefix(p); err != nil {
		return err
	}
	for _, r := range ranges {
		if r.prefix.Overlaps(p) {
			return fmt.Errorf("overlaps %v, which is %s; use an ordinary unicast address", r.prefix, r.what)
		}
	}
	return nil
}
