package config

import (
	"maps"
	"slices"
	"strings"

	"fairlead/internal/site"
)

// finishSite gives services the backends of their groups, and reports what site.Spec.Validate finds.
func finishSite(d *decoder, s *siteDraft, root *node) {
	groupNames := slices.Sorted(maps.Keys(s.groups))
	for i := range s.Services {
		service := &s.Services[i]
		backends, found := s.groups[service.Group]
		switch line := root.find("services").item(i).find("group").line; {
		case service.Group == "" || d.full():
		case found:
			service.Backends = backends
		case len(groupNames) == 0:
			d.errorf(line, `service %q: group %q is unknown; define it under "groups"`, service.Name, service.Group)
		default:
			d.errorf(line, "service %q: group %q is unknown; %s", service.Name, service.Group, suggest(service.Group, groupNames))
		}
	}
	for _, p := range s.Validate() {
		s.report(d, root, p)
	}
}

// report gives a problem its line. It drops one that follows from a value which could not be read, since that has
// an error already.
func (s *siteDraft) report(d *decoder, root *node, p site.Problem) {
	at, other := s.locate(root, p.Path), s.locate(root, p.Other)
	if group := s.groupOf(p.Path); group != "" {
		p.Subject = "group " + quote(group) // so that it is reported once, however many services use the group
	}
	switch {
	case at.failed || other.failed:
	case other.form == formAbsent || other.line == at.line:
		d.errorf(at.line, "%v", p)
	default:
		d.errorf(at.line, "%v (see line %d)", p, other.line)
	}
}

// locate returns the value that a field of the Spec was read from.
func (s *siteDraft) locate(root *node, path site.Path) *node {
	if group := s.groupOf(path); group != "" {
		return root.find("groups").find(group).item(path.Item)
	}
	n := root.find(string(path.Section))
	if path.Index != site.Whole {
		n = n.item(path.Index)
	}
	for key := range strings.FieldsFuncSeq(path.Key, func(r rune) bool { return r == '.' }) {
		n = n.find(key)
	}
	if path.Item != site.Whole {
		n = n.item(path.Item)
	}
	return n
}

// groupOf returns the name of the group in which a field is written, or "".
func (s *siteDraft) groupOf(path site.Path) string {
	if path.Key != "backends" || path.Item == site.Whole {
		return ""
	}
	return s.Services[path.Index].Group
}
