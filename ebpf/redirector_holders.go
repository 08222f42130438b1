package ebpf

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"fairlead/ebpf/internal/abi"
	"fairlead/ebpf/internal/image"
)

// encodedTables holds the tables of holders by the name of their service. Encoding one takes far longer than copying
// it into an image, so each plan takes over what it can from the one before.
type encodedTables map[string][]encodedTable

type encodedTable struct {
	columns [][]uint16
	rows    image.Rows
}

// encodeTables returns the services' tables, of which it encodes only those that old lacks.
func encodeTables(services []*Service, old encodedTables) encodedTables {
	tables := encodedTables{}
	for _, s := range services {
		if s.Holders == nil {
			continue
		}
		for _, t := range s.Holders.Tables {
			encoded := encodedTable{columns: slices.Clone(t.Columns)}
			same := func(e encodedTable) bool { return slices.EqualFunc(e.columns, t.Columns, sameColumn) }
			if i := slices.IndexFunc(old[s.Name], same); i >= 0 {
				encoded.rows = old[s.Name][i].rows
			} else {
				encoded.rows = image.NewRows(t.Columns)
			}
			tables[s.Name] = append(tables[s.Name], encoded)
		}
	}
	return tables
}

// addHolders adds a service's struct holders and returns its offset. peers has each backend's index as a peer.
func (p *redirectorPlan) addHolders(m *image.Builder, s *Service, peers []uint16) uint32 {
	members := make([]uint32, len(s.Backends))
	for i, b := range s.Backends {
		path := p.paths[peers[i]]
		// A packet for a holder to which there is no route is lost, so the others get their turn first.
		unreachable := !path.Local && path.Egress.Link == 0
		members[i] = uint32(peers[i]) |
			uint32(flagIf(abi.RedirectorMemberFlagMEMBER_DOUBTFUL, b.Doubtful || unreachable)|
				flagIf(abi.RedirectorMemberFlagMEMBER_STOCK, b.Stock)|
				flagIf(abi.RedirectorMemberFlagMEMBER_SELF, path.Local))
	}
	h := s.Holders
	record := abi.RedirectorHolders{
		Members: m.AddShared(image.Encode(members)), TableCount: uint16(len(h.Tables)),
		Flags: uint16(flagIf(abi.RedirectorHoldersFlagHOLDERS_LEARNING, h.Learning) |
			flagIf(abi.RedirectorHoldersFlagHOLDERS_TRANSLATED, h.Translated) |
			flagIf(abi.RedirectorHoldersFlagHOLDERS_RETIRED, h.Retired) |
			flagIf(abi.RedirectorHoldersFlagHOLDERS_ASK_STAND_INS, h.AskStandIns && s.Protocol == TCP)),
	}
	if len(h.StandIns) > 0 {
		record.StandIns, record.Classes = m.AddShared(encodeStandIns(h.StandIns)), uint32(len(h.StandIns)/len(s.Backends))
	}
	var guarded []netip.Prefix
	for _, l := range h.Guarded {
		key := [4]byte{4, 0, byte(l.Port >> 8), byte(l.Port)}
		if l.IPv6 {
			key[0] = 6
		}
		guarded = append(guarded, netip.PrefixFrom(netip.AddrFrom4(key), 32))
	}
	record.Guarded, _ = m.AddSet(guarded)
	for i, t := range h.Tables {
		rows := p.tables[s.Name][i].rows
		record.Tables[i] = abi.RedirectorHolderTable{
			Key: image.Words(t.Key), Codes: m.AddShared(rows.Codes), Rows: m.AddShared(rows.Pool),
			BucketMask: uint32(max(t.buckets(), 1) - 1), CodeBits: uint8(rows.CodeBits), Width: uint8(rows.Width),
			Flags: uint16(flagIf(abi.BalancerServiceFlagSERVICE_ADAPTIVE, t.Table == Adaptive) |
				flagIf(abi.BalancerServiceFlagSERVICE_HASH_SOURCE, t.Hash == HashSource)),
		}
	}
	return m.Add(image.Encode(record))
}

// encodeStandIns is image.Encode without the cost of reflection.
func encodeStandIns(rows [][3]uint16) []byte {
	encoded := make([]byte, 0, 6*len(rows))
	for _, row := range rows {
		for _, backend := range row {
			encoded = binary.LittleEndian.AppendUint16(encoded, backend)
		}
	}
	return encoded
}

func flagIf[F ~uint32](flag F, on bool) F {
	if on {
		return flag
	}
	return 0
}

func (t *HolderTable) buckets() int {
	if len(t.Columns) == 0 {
		return 0
	}
	return len(t.Columns[0])
}
