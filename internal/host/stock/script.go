package stock

import (
	_ "embed"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"text/template"

	"fairlead/internal/host/localvip"
	"fairlead/internal/host/sysctl"
	"fairlead/internal/site"
	"fairlead/iptables"
)

//go:embed script.sh.tmpl
var scriptText string

// command is the words of one line of the script. Printing it quotes them, so the template holds no raw text of the user's.
type command []string

var plainWord = regexp.MustCompile(`^[A-Za-z0-9_.,:/+=-]+$`)

func (c command) String() string {
	words := make([]string, len(c))
	for i, word := range c {
		if !plainWord.MatchString(word) {
			word = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
		words[i] = word
	}
	return strings.Join(words, " ")
}

type scriptFirewall struct {
	Tool        string
	Rules, Bare []command
}

type scriptData struct {
	Plan
	Chain, Tag, DevicePrefix                         string
	DeviceGroup, RouteProtocol, AddressMetric        int
	TunnelKinds, KeptDevices, KeptVIPs               command
	Firewalls                                        []scriptFirewall
	Preflight, VIPSteps, DeviceSteps, PortSteps, ARP []command
}

// Script returns a POSIX shell script that does what Apply does, with ip and iptables.
func (p Plan) Script() (string, error) {
	data := scriptData{
		Plan:  p,
		Chain: "FL-" + firewallOwner + "-" + chainName,
		// The firewall driver takes a jump with such a comment for its own, so Apply replaces it and Cleanup removes it.
		Tag:          "fairlead:" + firewallOwner + ":0000000000000000",
		DevicePrefix: devicePrefix, DeviceGroup: deviceGroup, TunnelKinds: tunnelKinds,
		RouteProtocol: int(localvip.Stock), AddressMetric: localvip.AddressMetric,
	}
	for _, a := range p.Addresses {
		data.Preflight = append(data.Preflight, command{"need_address", a.String()})
	}
	for _, f := range families {
		if rules := p.rules(f); len(rules)+len(p.bareRules(f)) > 0 {
			tool := map[iptables.Family]string{iptables.IPv4: "iptables", iptables.IPv6: "ip6tables"}[f]
			data.Firewalls = append(data.Firewalls, scriptFirewall{tool, commands(rules), commands(p.bareRules(f))})
		}
	}
	data.addVIPs(p.VIPs())
	data.addDevices(p.devices())
	for _, port := range p.ports() {
		data.PortSteps = append(data.PortSteps,
			command{"open_port", fmt.Sprint(int(port.family)), fmt.Sprint(port.number), fmt.Sprint(port.protocol), port.device, port.tag()})
	}
	var text strings.Builder
	err := template.Must(template.New("script").Parse(scriptText)).Execute(&text, data)
	return text.String(), err
}

func commands(rules []iptables.Rule) []command {
	lines := make([]command, len(rules))
	for i, rule := range rules {
		lines[i] = command(rule)
	}
	return lines
}

func settingSteps(settings []sysctl.Setting) []command {
	var steps []command
	for _, s := range settings {
		verb := "exactly"
		if s.AtLeast {
			verb = "at_least"
		}
		steps = append(steps, command{verb, fmt.Sprint(s.Value), s.Path()})
	}
	return steps
}

func (s *scriptData) addVIPs(vips []netip.Prefix) {
	for _, vip := range vips {
		text := site.FormatPrefix(vip) // As ip prints it.
		s.KeptVIPs = append(s.KeptVIPs, text)
		s.VIPSteps = append(s.VIPSteps, command{"local_route", text})
		if localvip.Stock.NeedsAddress(vip) {
			s.VIPSteps = append(s.VIPSteps, command{"local_address", text})
		}
		if vip.Addr().Is4() {
			s.ARP = settingSteps(localvip.ARPSettings())
		}
	}
}

func (s *scriptData) addDevices(devices []device) {
	modes := map[string]string{"ipip": "ipip", "sit": "ip6ip", "ip6tnl": "any"}
	for _, d := range devices {
		s.KeptDevices = append(s.KeptDevices, d.name+" "+d.alias())
		steps := []command{{"add_device", d.name, d.alias(), d.kind, "mode", modes[d.kind], "local", d.local.String()}}
		steps = append(steps, settingSteps(d.settings())...)
		if d.inner4 {
			steps = append(steps, command{"ip", "address", "replace", anchor.String() + "/32", "scope", "host", "dev", d.name})
		}
		s.DeviceSteps = append(append(s.DeviceSteps, steps...), command{"ip", "link", "set", d.name, "up"})
	}
}
