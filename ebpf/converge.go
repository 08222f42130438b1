package ebpf

import (
	"errors"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
)

// How long Apply waits for a new next hop to answer. A first Apply may replace a program that forwards well, and a
// later one must not let a dead backend hold up a change.
const (
	firstPatience = 3 * time.Second
	laterPatience = 300 * time.Millisecond
)

// running is what a Balancer has put into the kernel.
type running struct {
	layout   *layout
	paths    []path
	image    []byte
	counters *counterSet[tally]
	program  *program
	operator *operatorProgram
	fallback string
}

// converge makes the kernel run l, by the least of: nothing, a new image, a new program.
func (b *Balancer) converge(l *layout) error {
	links, err := readLinks(b.netlink, b.config.Interfaces)
	if err != nil {
		return err
	}
	operator, err := openOperator(b.config.Program)
	if err != nil {
		return err
	}
	old, next := b.running, &running{}
	if old == nil {
		old = &running{}
	}
	*next = *old
	if operator != nil && (old.operator == nil || old.operator.id != operator.id) {
		next.operator = operator
	} else {
		operator.close()
	}

	if err = b.prepare(next, l, links); err == nil {
		err = b.install(old, next, links)
	}
	if err != nil {
		next.release(old)
		return err
	}
	b.running = next
	if next.counters != old.counters {
		err = next.counters.succeed(old.counters)
	}
	old.release(next)
	if next.layout != old.layout {
		err = errors.Join(err, next.counters.retain(l.tallies))
	}
	if next.operator != old.operator {
		err = errors.Join(err, next.operator.unpinOthers())
	}
	if old.program == nil {
		// Interfaces that an earlier driver had and this one has not; and the mode, known only now, bears on paths.
		removed, problem := b.attacher.detach(links, links.listed)
		b.writes += uint64(removed)
		err = errors.Join(err, problem, b.refresh())
	}
	if err != nil {
		b.config.Logger.Warn("cannot tidy up after a change to XDP", "error", err)
	}
	return nil
}

// prepare gives r the paths, counters and image for l. It changes nothing that a packet meets.
func (b *Balancer) prepare(r *running, l *layout, links *links) (err error) {
	if r.layout == l {
		return nil
	}
	patience := laterPatience
	if r.layout == nil {
		patience = firstPatience
	}
	if r.paths, err = b.resolver.resolve(l.backends, l.state.Self, links, patience); err != nil {
		return err
	}
	if r.counters == nil || !r.counters.assign(l.tallies) {
		if r.counters, err = newCounterSet(dropTallies(), len(l.tallies)); err != nil {
			return err
		}
		r.counters.assign(l.tallies)
	}
	r.layout, r.image = l, l.image(r.counters.slots, len(r.image))
	l.putBackends(r.image, r.paths, r.counters.slots)
	return nil
}

// install takes the kernel from old, or from whatever has become of it, to next.
func (b *Balancer) install(old, next *running, links *links) error {
	features := next.layout.features
	if links.trunked() {
		features |= balancerFeatureFEATURE_VLAN
	}
	p, front := old.program, b.wantedFront(next.counters)
	if p == nil || p.front != front || features&^p.features != 0 || !p.slot.fits(next.image) || next.counters != old.counters || next.operator != old.operator {
		// Loading is slow, and a caller tries again for as long as the hook is taken.
		err := b.attacher.checkFree(links.listed)
		if err != nil {
			return err
		}
		spec := programSpec{name: b.attacher.name, features: features, counters: next.counters, front: front, operator: next.operator}
		if next.program, err = loadProgram(spec, next.image); err != nil {
			return err
		}
		return b.attach(old, next, links)
	}

	altered := !p.slot.intact()
	if slices.ContainsFunc(links.listed, func(link netlink.Link) bool { return hookOf(link).program != p.id }) ||
		(old.operator != nil && !old.operator.linked(p.resume)) {
		if err := b.attach(old, next, links); err != nil {
			return err
		}
		b.repairs++
	}
	if altered || next.layout != old.layout {
		if err := p.slot.store(next.image); err != nil {
			return err
		}
		b.writes++
	}
	if altered {
		b.repairs++
	}
	return nil
}

func (b *Balancer) attach(old, next *running, links *links) error {
	// A new array is filled before its entry runs; an array in use changes only once nothing else can fail.
	inUse := next.operator == nil || next.operator.holds(operatorSlot, next.operator.id)
	if !inUse {
		if err := next.operator.link(next.program.resume); err != nil {
			return err
		}
	}
	fallback, err := b.attacher.attach(links.listed, b.config.Mode, next.program.entry)
	if err == nil && inUse && next.operator != nil {
		err = next.operator.link(next.program.resume)
	}
	if err != nil {
		return err
	}
	b.writes++
	if fallback == "" || old.fallback == "" {
		if next.fallback = fallback; fallback != "" {
			b.config.Logger.Warn("XDP runs in generic mode, which is several times slower", "interfaces", b.config.Interfaces, "cause", fallback)
		}
	}
	return nil
}

// refresh brings the paths up to date.
func (b *Balancer) refresh() error {
	r := b.running
	if r == nil {
		return nil
	}
	links, err := readLinks(b.netlink, b.config.Interfaces)
	if err != nil {
		return err
	}
	paths, err := b.resolver.resolve(r.layout.backends, r.layout.state.Self, links, 0)
	if err != nil || slices.Equal(paths, r.paths) {
		return err
	}
	if links.trunked() && r.program.features&balancerFeatureFEATURE_VLAN == 0 {
		// This program cannot tag.
		if err := b.converge(r.layout); err != nil {
			return err
		}
		r = b.running
	}
	r.layout.putBackends(r.image, paths, r.counters.slots)
	if err := r.program.slot.store(r.image); err != nil {
		return err
	}
	r.paths = paths
	b.writes++
	return nil
}

// withdraw takes our program, and any that an earlier driver left, off the interfaces.
func (b *Balancer) withdraw() error {
	links, err := readLinks(b.netlink, nil)
	if err != nil {
		return err
	}
	removed, err := b.attacher.detach(links, nil)
	b.writes += uint64(removed)
	if err == nil {
		b.forget()
	}
	return err
}

func (b *Balancer) forget() {
	if b.running != nil {
		b.running.release(&running{})
		b.running = nil
	}
}

// release closes what r has and keep has not.
func (r *running) release(keep *running) {
	if r.program != keep.program {
		r.program.close()
	}
	if r.counters != keep.counters {
		r.counters.close()
	}
	if r.operator != keep.operator {
		r.operator.close()
	}
}
