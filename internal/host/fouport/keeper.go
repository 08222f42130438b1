package fouport

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"fairlead/internal/host/nft"
	"fairlead/internal/host/rtnl"
)

const (
	// lastingTable outlives the agent, as its sockets do. ownedTable outlives a flush of the firewall.
	lastingTable, ownedTable = "fairlead-ports", "fairlead-ports-live"
	// The guard comes after IPVS and the host's own firewall, which see what they would if the port were closed.
	guardPriority = 1000
	// moduleRetry spaces the questions to a kernel without FOU, which runs modprobe for each.
	moduleRetry = time.Minute
)

// Keeper keeps ports open for GRO alone. The redirector takes tunnel packets before they reach a socket, and a socket
// must take none that it leaves: the kernel would unwrap those for anyone, and with GUE hand them to any protocol, past
// the firewall. So a guard in nftables refuses all that comes for these ports, as the kernel does for a closed one, and
// no port is open without it.
//
// The zero value is ready. It is not safe for concurrent use.
type Keeper struct {
	lasting *nft.Keeper
	owned   *nft.Owned
	// missed is when the kernel was last found to have no FOU.
	missed time.Time
	writes uint64
}

// Apply makes the agent's ports equal want, and is safe to repeat. It passes over a port that something else has, and
// does nothing on a kernel without FOU.
func (k *Keeper) Apply(ctx context.Context, want []Port) error {
	if time.Since(k.missed) < moduleRetry {
		return nil
	}
	open, err := List()
	if errors.Is(err, ErrNoFOU) && k.missed.IsZero() && rtnl.LoadFOU(ctx) == nil {
		open, err = List()
	}
	if errors.Is(err, ErrNoFOU) {
		k.missed = time.Now()
		return nil
	} else if err != nil {
		return err
	}
	if err := k.closeAllBut(open, want); err != nil {
		return err
	}
	want = slices.DeleteFunc(slices.Clone(want), func(p Port) bool { return open[p] != Agent && !p.isFree() })
	if err := k.guard(want); err != nil {
		return errors.Join(fmt.Errorf("guard the tunnel ports, which needs nftables with its reject rule: %w", err), k.closeAllBut(open, nil))
	}
	for _, p := range want {
		if open[p] == Agent {
			continue
		}
		if err := p.open(nl.NewRtAttr(agentMark, nil)); err != nil {
			return err
		}
		k.writes++
	}
	return nil
}

// closeAllBut also takes the ports that it closes out of open.
func (k *Keeper) closeAllBut(open map[Port]Opener, keep []Port) error {
	for p, opener := range open {
		if opener != Agent || slices.Contains(keep, p) {
			continue
		}
		if _, err := p.Close(); err != nil {
			return err
		}
		delete(open, p)
		k.writes++
	}
	return nil
}

// isFree tries the port with a plain socket, so that the guard never stands in front of another program's.
func (p Port) isFree() bool {
	network := "udp4"
	if p.IPv6 {
		network = "udp6"
	}
	socket, err := net.ListenUDP(network, &net.UDPAddr{Port: int(p.Number)})
	return err == nil && socket.Close() == nil
}

func (k *Keeper) guard(ports []Port) error {
	if k.lasting == nil {
		k.lasting, k.owned = nft.NewKeeper(lastingTable), nft.NewOwned(ownedTable)
	}
	table, before := guardTable(ports), k.lasting.Writes()
	err := k.lasting.Apply(table)
	k.writes += k.lasting.Writes() - before
	if err != nil {
		return errors.Join(err, k.Close())
	}
	return k.owned.Apply(table)
}

func guardTable(ports []Port) nft.Table {
	if len(ports) == 0 {
		return nft.Table{}
	}
	// Every packet for the host comes by here, so the first rule lets most of them go.
	rules := []nft.Rule{nft.NewRule(nft.Meta(expr.MetaKeyL4PROTO, expr.CmpOpNeq, unix.IPPROTO_UDP), nft.Accept)}
	refuse := []expr.Any{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH}}
	for _, p := range ports {
		rules = append(rules, nft.NewRule(nft.Transport(nft.DestinationPort, nl.BEUint16Attr(p.Number)...), nft.Family(p.IPv6), refuse))
	}
	// IPv6 is reassembled after this hook, so a first fragment that ends before its protocol is named could be for any
	// port. RFC 7112 has hosts drop it.
	offset := []expr.Any{&expr.Exthdr{Op: expr.ExthdrOpIpv6, DestRegister: 1, Type: unix.IPPROTO_FRAGMENT, Offset: 2, Len: 2}}
	rules = append(rules,
		nft.NewRule(nft.Protocol(unix.IPPROTO_UDP), nft.Accept),
		nft.NewRule(offset, nft.Mask(0xff, 0xf8), nft.Is(expr.CmpOpEq, 0, 0), nft.Drop))
	return nft.Table{Chains: []nft.Chain{{Name: "guard", Hook: nftables.ChainHookInput, Priority: guardPriority, Rules: rules}}}
}

// Writes counts the changes made to what outlives the agent.
func (k *Keeper) Writes() uint64 { return k.writes }

// Close leaves the ports open and guarded, so that packets are merged while the agent restarts.
func (k *Keeper) Close() error { return k.owned.Close() }

// Cleanup closes the agent's ports, and removes their guard.
func Cleanup() error {
	var k Keeper
	open, err := List()
	if err != nil && !errors.Is(err, ErrNoFOU) {
		return err
	}
	if err := k.closeAllBut(open, nil); err != nil {
		return err
	}
	return k.guard(nil)
}
