package ipvs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"fairlead/ipvs"
)

const (
	bypassTable = "fairlead-ipvs"
	// IPVS has the priorities 98 and 99 on the input hook.
	beforeIPVS, afterIPVS = 97, 100
	// disguise turns the numbers of TCP, UDP and ICMP into those of protocols that IPVS does not know.
	disguise = 0x80
)

// bypass takes the packets that this host's redirector has unwrapped past IPVS.
//
// Leaving them unmarked is not enough: they match the entry that IPVS made when it sent them, or their flow's earlier
// packets, into a tunnel, and would go round again. Nothing tells IPVS to skip a packet, but it skips protocols that it
// does not know, so the protocol's number is disguised for the length of its hooks. iptables cannot run after those.
type bypass struct{ writes uint64 }

type bypassChain struct {
	name     string
	priority nftables.ChainPriority
	rules    [][]expr.Any
}

func bypassChains(mark uint32) []bypassChain {
	rule := func(family byte, protocolOffset uint32, bit byte) []expr.Any {
		const header = expr.PayloadBaseNetworkHeader
		return slices.Concat(
			testMark(mark, expr.CmpOpEq, mark),
			// The redirector's bits may be among those of a generation's mark.
			testMark(markMask, expr.CmpOpNeq, ipvs.FirstMark),
			[]expr.Any{
				&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1},
				&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte{family}},
				&expr.Payload{OperationType: expr.PayloadLoad, DestRegister: 1, Base: header, Offset: protocolOffset, Len: 1},
				&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{0xff &^ disguise}, Xor: []byte{bit}},
				&expr.Payload{OperationType: expr.PayloadWrite, SourceRegister: 1, Base: header, Offset: protocolOffset, Len: 1},
			})
	}
	rules := func(bit byte) [][]expr.Any {
		return [][]expr.Any{rule(unix.NFPROTO_IPV4, 9, bit), rule(unix.NFPROTO_IPV6, 6, bit)}
	}
	return []bypassChain{{"show", afterIPVS, rules(0)}, {"hide", beforeIPVS, rules(disguise)}}
}

func testMark(mask uint32, op expr.CmpOp, value uint32) []expr.Any {
	word := func(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }
	return []expr.Any{
		&expr.Meta{Key: expr.MetaKeyMARK, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: word(mask), Xor: word(0)},
		&expr.Cmp{Op: op, Register: 1, Data: word(value)},
	}
}

// apply keeps IPVS from the packets whose mark has these bits. With none it removes the table.
func (b *bypass) apply(mark uint32) error {
	if err := b.set(mark); err != nil {
		return fmt.Errorf("nftables table %q, which a host that is balancer and backend needs for IPVS: %w", bypassTable, err)
	}
	return nil
}

func (b *bypass) set(mark uint32) error {
	conn, err := nftables.New()
	if err != nil {
		return err
	}
	table, err := conn.ListTableOfFamily(bypassTable, nftables.TableFamilyINet)
	switch exists := err == nil; {
	case !exists && mark == 0:
		// A kernel without nftables has no table to remove either.
		return nil
	case !exists && !errors.Is(err, unix.ENOENT):
		return err
	case exists && mark != 0 && holds(conn, table, bypassChains(mark)):
		return nil
	case exists:
		conn.DelTable(table)
	}
	if mark != 0 {
		table = conn.AddTable(&nftables.Table{Name: bypassTable, Family: nftables.TableFamilyINet})
		for _, c := range bypassChains(mark) {
			chain := conn.AddChain(&nftables.Chain{
				Table: table, Name: c.name, Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookInput, Priority: &c.priority,
			})
			for _, rule := range c.rules {
				conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rule})
			}
		}
	}
	if err := conn.Flush(); err != nil {
		return err
	}
	b.writes++
	return nil
}

func holds(conn *nftables.Conn, table *nftables.Table, want []bypassChain) bool {
	return !slices.ContainsFunc(want, func(c bypassChain) bool {
		rules, err := conn.GetRules(table, &nftables.Chain{Name: c.name})
		return err != nil || !slices.EqualFunc(rules, c.rules, func(have *nftables.Rule, want []expr.Any) bool {
			return reflect.DeepEqual(have.Exprs, want)
		})
	})
}
