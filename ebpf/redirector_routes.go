package ebpf

import (
	"bytes"
	"encoding/binary"
	"slices"

	"fairlead/ebpf/internal/abi"
	"fairlead/ebpf/internal/image"
	"fairlead/ebpf/internal/nexthop"
)

// followPeers is called when routes have changed. The kernel looks for a second hop's route only on the interface that
// the image names, so a route that moves to another one cannot wait for the next Apply.
func (r *Redirector) followPeers() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := r.running
	if p == nil {
		return nil
	}
	paths, err := r.peers.Paths(p.peers, p.self)
	if err != nil {
		return err
	}
	tables, err := withPeerLinks(p.image, paths)
	if err != nil || tables == nil {
		return err
	}
	// The order of holders is as it was, so the generation stays and walks that are under way go on.
	if err := p.slot.Store(tables); err != nil {
		return err
	}
	p.image = tables
	r.writes++
	return nil
}

// withPeerLinks returns a copy of an image in which each peer that has a route is reached by that route's interface, or
// nil if that is so already. All else that follows from paths is left to the next Apply.
func withPeerLinks(tables []byte, paths []nexthop.Path) ([]byte, error) {
	start, records := binary.Size(abi.RedirectorHeader{}), make([]abi.RedirectorPeer, len(paths))
	if _, err := binary.Decode(tables[start:], binary.LittleEndian, records); err != nil {
		return nil, err
	}
	for i, path := range paths {
		if path.Egress.Link == 0 {
			continue
		}
		if records[i].Interface == 0 {
			records[i].Source = image.AddressWords(path.Source)
		}
		records[i].Interface = uint32(path.Egress.Link)
	}
	encoded := image.Encode(records)
	if bytes.HasPrefix(tables[start:], encoded) {
		return nil, nil
	}
	return slices.Concat(tables[:start], encoded, tables[start+len(encoded):]), nil
}
