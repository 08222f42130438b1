// Package quiclb gives a quic-go server connection IDs that name it, so that a service with "hash: quic" finds the
// server whatever the client's address and whatever the table.
//
// The IDs have the unencrypted format of QUIC-LB (draft-ietf-quic-load-balancers): an octet with config ID 0 and the
// length of the rest, a 4-byte server ID, and a random nonce.
package quiclb

import (
	"crypto/rand"

	"github.com/quic-go/quic-go"

	"fairlead/internal/table"
)

// length leaves a nonce of 11 bytes, too many for two of a server's IDs ever to be the same by chance.
const length = 16

// Generator is a [quic.ConnectionIDGenerator]. It is safe for concurrent use.
type Generator struct{ serverID [4]byte }

// New returns the generator for the backend that has this name in the services file.
func New(backend string) *Generator { return &Generator{table.ServerID(backend)} }

// GenerateConnectionID returns a new ID. It never fails.
func (g *Generator) GenerateConnectionID() (quic.ConnectionID, error) {
	id := [length]byte{length - 1}
	nonce := id[1+copy(id[1:], g.serverID[:]):]
	_, err := rand.Read(nonce)
	return quic.ConnectionIDFromBytes(id[:]), err
}

// ConnectionIDLen returns the length of every ID.
func (*Generator) ConnectionIDLen() int { return length }
