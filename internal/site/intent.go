package site

import "time"

// Intent is all that a site's sources have asked for, before it is merged into one Spec.
type Intent struct {
	// File is the last accepted services file, whether it was read from disk or applied.
	File *Spec `json:"config"`
	// OnDisk is the conductor's own services file as it was when File was accepted.
	OnDisk FileStamp `json:"file,omitzero"`
	// Contributions are what the other sources last gave.
	Contributions map[Source]Contribution `json:"contributions,omitempty"`
}

// FileStamp tells a starting conductor whether its services file has changed.
type FileStamp struct {
	// Reader names the conductor that read it.
	Reader   string    `json:"reader"`
	Checksum string    `json:"checksum"`
	Read     time.Time `json:"read"`
}

// Source names something that adds to the services file.
type Source string

// The sources.
const (
	FromConsul     Source = "consul"
	FromKubernetes Source = "kubernetes"
)

// Contribution is what a source adds to the services file.
type Contribution struct {
	Services []Service `json:"services,omitempty"`
	// Backends are for the file's services that have none of their own, by service name.
	Backends map[string][]Backend `json:"backends,omitempty"`
}
