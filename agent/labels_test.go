package agent

import (
	"log/slog"
	"testing"

	"fairlead/internal/config"
)

func TestAnAgentThatBootsAloneKeepsItsNodesPeers(t *testing.T) {
	cfg := &config.BGP{Peers: []config.Peer{
		{ASN: 1}, {ASN: 2, Nodes: config.NodeSelector{"rack": {"a"}}}, {ASN: 3, Nodes: config.NodeSelector{"rack": {"b"}}},
	}}
	dir, log := t.TempDir(), slog.New(slog.DiscardHandler)
	labels := loadLabels(dir, log)
	if peers := labels.narrow(cfg).Peers; len(peers) != 1 || labels.problem(cfg) == "" {
		t.Errorf("without labels the peers are %v, and the problem is %q", peers, labels.problem(cfg))
	}
	if told := (map[string]string{"rack": "b"}); !labels.update(cfg, told) || labels.update(cfg, told) {
		t.Error("labels must be news once")
	}

	labels = loadLabels(dir, log)
	labels.update(cfg, nil)
	if peers := labels.narrow(cfg).Peers; len(peers) != 2 || peers[1].ASN != 3 || labels.problem(cfg) != "" {
		t.Errorf("after a restart the peers are %v, and the problem is %q", peers, labels.problem(cfg))
	}
}
