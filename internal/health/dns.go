package health

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strings"

	"golang.org/x/net/dns/dnsmessage"
)

var rcodeNames = map[dnsmessage.RCode]string{
	dnsmessage.RCodeFormatError:    "FORMERR",
	dnsmessage.RCodeServerFailure:  "SERVFAIL",
	dnsmessage.RCodeNameError:      "NXDOMAIN",
	dnsmessage.RCodeNotImplemented: "NOTIMP",
	dnsmessage.RCodeRefused:        "REFUSED",
}

func askDNS(conn net.Conn, query string) error {
	const invalid = wrongAnswer("the name to ask for is not valid")
	name, err := dnsmessage.NewName(strings.TrimSuffix(query, ".") + ".")
	if err != nil {
		return invalid
	}
	question := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: uint16(rand.Uint32()), RecursionDesired: true},
		Questions: []dnsmessage.Question{{Name: name, Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}},
	}
	packet, err := question.Pack()
	if err != nil {
		return invalid
	}
	if _, err := conn.Write(packet); err != nil {
		return err
	}
	for answer := make([]byte, 512); ; {
		n, err := conn.Read(answer)
		if err != nil {
			return err
		}
		var parser dnsmessage.Parser
		header, err := parser.Start(answer[:n])
		switch {
		case err != nil || !header.Response || header.ID != question.ID: // Not the answer, which may still come.
		case header.RCode == dnsmessage.RCodeSuccess:
			return nil
		case rcodeNames[header.RCode] != "":
			return wrongAnswer(rcodeNames[header.RCode])
		default:
			return wrongAnswer(fmt.Sprintf("response code %d", header.RCode))
		}
	}
}
