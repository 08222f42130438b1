package config

import (
	"maps"
	"slices"
	"strings"

	"fairlead/internal/schema"
	"fairlead/internal/site"
)

// finishSite gives services the backends of their groups, and reports what site.Spec.Validate finds.
func finishSite(d *schema.Decoder, s *siteDraft, root *schema.Node) {
	written, groupNames := root.Find("services"), slices.Sorted(maps.Keys(s.groups))
	for i := range s.Services {
		service := &s.Services[i]
		backends, found := s.groups[service.Group]
		switch line := written.Item(i).Find("group").KeyLine; {
		case service.Group == "" || d.Full():
		case found:
			service.Backends = backends
		case len(groupNames) == 0:
			d.Errorf(line, `service %q: group %q is unknown; define it under "groups"`, service.Name, service.Group)
		default:
			d.Errorf(line, "service %q: group %q is unknown; %s", service.Name, service.Group, schema.Suggest(service.Group, groupNames))
		}
	}
	for _, p := range s.Validate() {
		s.report(d, root, p)
	}
}

// report gives a problem its line. It drops one that follows from a value which could not be read, since that has
// an error already.
func (s *siteDraft) report(d *schema.Decoder, root *schema.Node, p site.Problem) {
	at, other := s.locate(root, p.Path), s.locate(root, p.Other)
	if group := s.groupOf(p.Path); group != "" {
		p.Subject = "group " + schema.Quote(group) // so that it is reported once, however many services use the group
	}
	switch {
	case at.Failed || other.Failed || d.Full():
	case other.Form == schema.FormAbsent || other.KeyLine == at.KeyLine:
		d.Errorf(at.KeyLine, "%v", p)
	default:
		d.Errorf(at.KeyLine, "%v (see line %d)", p, other.KeyLine)
	}
}

// locate returns the value that a field of the Spec was read from.
func (s *siteDraft) locate(root *schema.Node, path site.Path) *schema.Node {
	if group := s.groupOf(path); group != "" {
		return root.Find("groups").Find(group).Item(path.Item)
	}
	n := root.Find(string(path.Section))
	if path.Index != site.Whole {
		n = n.Item(path.Index)
	}
	for key := range strings.FieldsFuncSeq(path.Key, func(r rune) bool { return r == '.' }) {
		n = n.Find(key)
	}
	if path.Item != site.Whole {
		n = n.Item(path.Item)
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
