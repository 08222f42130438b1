package config

import (
	"os"
	"path/filepath"

	"fairlead/internal/site"
)

// LoadServices reads a services file. As with every loader here, its error is an *Error.
func LoadServices(path string) (*site.Spec, error) {
	d := newDecoder(path)
	return d.services(d.open())
}

// ParseServices reads a services file from memory, and touches neither files nor the environment.
// Messages call the file by name.
func ParseServices(name string, data []byte) (*site.Spec, error) {
	d := &decoder{findings: findings{file: name}}
	return d.services(d.parse(data))
}

// LoadAgent reads an agent file and its secrets, but not the services file that it may name.
func LoadAgent(path string) (*Agent, error) {
	d := newDecoder(path)
	return decode(d, d.open(), KindAgent, agentFile)
}

// LoadConductor reads a conductor file and its secrets, but not the services file that it names.
func LoadConductor(path string) (*Conductor, error) {
	d := newDecoder(path)
	return decode(d, d.open(), KindConductor, conductorFile)
}

func newDecoder(path string) *decoder {
	d := &decoder{findings: findings{file: path}, dir: filepath.Dir(path), lookupEnv: os.LookupEnv, readFile: readFile}
	if dir, err := filepath.Abs(d.dir); err == nil {
		d.dir = dir
	}
	return d
}

// open returns the tree of the decoder's file, or nil after reporting why not.
func (d *decoder) open() *node {
	data, err := readFile(d.file, MaxFileSize)
	if err != nil {
		d.cause = err
		d.errorf(0, "cannot read the file: %v", reason(err))
		return nil
	}
	return d.parse(data)
}

func (d *decoder) services(root *node) (*site.Spec, error) {
	d.lookupEnv = nil
	draft, err := decode(d, root, KindServices, servicesFile)
	if err != nil {
		return nil, err
	}
	// No two services share the list of a group, and an empty list is stored as one and not as null.
	spec := draft.Spec
	spec.Services = append([]site.Service{}, spec.Services...)
	for i := range spec.Services {
		spec.Services[i].Backends = append([]site.Backend{}, spec.Services[i].Backends...)
	}
	return &spec, nil
}

func decode[S any](d *decoder, root *node, want Kind, file object[S]) (*S, error) {
	if root == nil {
		return nil, d.err()
	}
	if root.form != formMapping {
		d.errorf(root.line, `the file holds %s; it needs keys, such as "services:"`, root.form)
		return nil, d.err()
	}
	if fit := fits(root); fit[kindOf(root, d.file)] > fit[want]+1 {
		d.errorf(root.line, "this has the keys of %s, and %s is needed here", kindOf(root, d.file).phrase(), want.phrase())
		return nil, d.err()
	}
	result, _ := file.read(d, root)
	if err := d.err(); err != nil {
		return nil, err
	}
	return &result, nil
}
