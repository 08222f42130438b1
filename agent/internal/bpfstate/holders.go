package bpfstate

import (
	"math/bits"
	"slices"

	"fairlead/ebpf"
	"fairlead/internal/failover"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/table"
)

// ServiceWithHolders returns a service whose redirector follows lists of holders. listeners are the service's on this
// host, and translated says that the host is known to translate VIPs through conntrack.
func (t *Translator) ServiceWithHolders(svc *snapshot.Service, key site.Key, listeners []ebpf.Listener, translated bool) ebpf.Service {
	built := t.build(svc)
	holders := &ebpf.Holders{Learning: svc.Learning(), Translated: translated, Retired: true}
	holders.Tables = append(holders.Tables, holderTable(snapshot.ShapeOf(&svc.Frontend, key), built.columns))
	if svc.Other != nil {
		holders.Tables = append(holders.Tables, holderTable(svc.Other.Shape, usedColumns(svc.Other.Slots)))
	}
	if len(svc.Strays) > 0 {
		if built.strays == nil {
			built.strays = strayColumns(svc)
		}
		holders.Tables = append(holders.Tables, holderTable(snapshot.StrayShape, built.strays))
	}
	if built.standIns == nil {
		built.standIns = failover.NewStandIns(svc, built.columns[0]).Rankings
	}
	// Where this host's connections do not show, every packet would visit the stand-ins.
	holders.StandIns, holders.AskStandIns = built.standIns, translated || len(listeners) > 0
	if svc.Check != nil && svc.Check.Probe != "" && !translated {
		holders.Guarded = listeners
	}

	out := Service(svc)
	out.Holders = holders
	for i := range svc.Backends {
		b := &svc.Backends[i]
		out.Backends[i].Doubtful, out.Backends[i].Stock = b.Doubtful(), b.Agent == ""
		holders.Retired = holders.Retired && (b.Name != t.Backend || b.Drain.Done)
	}
	return out
}

func holderTable(shape snapshot.Shape, columns [][]uint16) ebpf.HolderTable {
	return ebpf.HolderTable{Table: tables[shape.Table], Hash: hashes[shape.Hash], Key: shape.Key, Columns: columns}
}

// strayColumns folds the strays into a table with several buckets for each, which keeps its lists short.
func strayColumns(svc *snapshot.Service) (columns [][]uint16) {
	const bucketsPerStray = 8
	strays := 0
	for _, set := range svc.Strays {
		strays += len(set)
	}
	size := min(1<<bits.Len(uint(bucketsPerStray*strays)), snapshot.StrayShape.Buckets)
	for i, b := range svc.Backends {
		for _, stray := range svc.Strays[b.Address] {
			bucket := int(stray) % size
			n := slices.IndexFunc(columns, func(column []uint16) bool { return column[bucket] == table.None || column[bucket] == uint16(i) })
			if n < 0 && len(columns) <= snapshot.MaxHolders {
				n, columns = len(columns), append(columns, slices.Repeat([]uint16{table.None}, size))
			}
			if n >= 0 {
				columns[n][bucket] = uint16(i)
			}
		}
	}
	return columns
}
