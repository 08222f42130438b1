package nft

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Owned is a table that no other process can change, and that `nft flush ruleset` passes over. It ends with Close or
// with this process. While it exists, `nft -f` refuses a file that names it.
type Owned struct {
	table *nftables.Table
	// conn is nil while there is no table.
	conn *nftables.Conn
	held contents
}

// NewOwned returns the owner of the named table. It neither reads nor writes the kernel.
func NewOwned(name string) *Owned {
	return &Owned{table: &nftables.Table{Name: name, Family: nftables.TableFamilyINet}}
}

// Apply makes the table equal want, in the calling thread's network namespace. With no chains it removes the table.
func (o *Owned) Apply(want Table) error {
	if len(want.Chains) == 0 {
		return o.Close()
	}
	if err := o.apply(want); err != nil {
		return fmt.Errorf("nftables table %q: %w", o.table.Name, err)
	}
	return nil
}

func (o *Owned) apply(want Table) error {
	if o.conn == nil {
		conn, socket, err := dial()
		if err != nil {
			return err
		}
		if err := createOwned(socket, o.table.Name); err != nil {
			return errors.Join(err, conn.CloseLasting())
		}
		o.conn, o.held = conn, contents{{kind: flagsPart}: describeFlags(o.table)}
	}
	if err := errors.Join(queueChanges(o.conn, o.table, o.held, want), o.conn.Flush()); err != nil {
		return err
	}
	o.held = want.contents(o.table)
	return nil
}

// createOwned writes its own batch, because the library sends no flags with a table.
func createOwned(socket *netlink.Conn, name string) error {
	const flagOwner = 2
	attributes, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: unix.NFTA_TABLE_NAME, Data: []byte(name + "\x00")},
		{Type: unix.NFTA_TABLE_FLAGS, Data: binary.BigEndian.AppendUint32(nil, flagOwner)},
	})
	if err != nil {
		return err
	}
	_, err = socket.SendMessages([]netlink.Message{
		message(unix.NFNL_MSG_BATCH_BEGIN, 0, unix.AF_UNSPEC, nil),
		message(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_NEWTABLE, netlink.Create|netlink.Excl|netlink.Acknowledge, unix.NFPROTO_INET, attributes),
		message(unix.NFNL_MSG_BATCH_END, 0, unix.AF_UNSPEC, nil),
	})
	if err == nil {
		_, err = socket.Receive()
	}
	return err
}

// Close removes the table, if there is one.
func (o *Owned) Close() error {
	if o == nil || o.conn == nil {
		return nil
	}
	conn := o.conn
	o.conn = nil
	return conn.CloseLasting()
}
