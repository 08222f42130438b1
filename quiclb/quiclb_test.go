package quiclb_test

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/quic-go/quic-go"

	"fairlead/quiclb"
)

func Example() {
	// Set Conn too, and call Listen as usual.
	transport := quic.Transport{ConnectionIDGenerator: quiclb.New("a")}

	id, _ := transport.ConnectionIDGenerator.GenerateConnectionID()
	fmt.Printf("% x, then %d random bytes\n", id.Bytes()[:5], id.Len()-5)
	// Output: 0f ca 97 81 12, then 11 random bytes
}

func TestIDsAreRoutableAndDistinct(t *testing.T) {
	g, seen := quiclb.New("abc"), map[quic.ConnectionID]bool{}
	for range 10_000 {
		id, err := g.GenerateConnectionID()
		if err != nil {
			t.Fatal(err)
		}
		// The server ID is the start of SHA-256's published digest of "abc".
		want := []byte{byte(id.Len() - 1), 0xba, 0x78, 0x16, 0xbf}
		if !bytes.HasPrefix(id.Bytes(), want) || id.Len() != g.ConnectionIDLen() || seen[id] {
			t.Fatalf("ID %v, want a new one of %d bytes that starts with %x", id, g.ConnectionIDLen(), want)
		}
		seen[id] = true
	}
}
