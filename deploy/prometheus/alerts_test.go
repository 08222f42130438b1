package prometheus

import (
	"os"
	"os/exec"
	"testing"

	"go.yaml.in/yaml/v3"

	"fairlead/internal/lab/labtest"
)

func readYAML(t *testing.T, path string, into any) {
	t.Helper()
	data, err := os.ReadFile(path)
	labtest.Must(t, err)
	labtest.Must(t, yaml.Unmarshal(data, into))
}

func TestAlertsFireAsTheirCasesSay(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), labtest.NeedTool(t, "promtool"), "test", "rules", "alerts_test.yaml").CombinedOutput()
	if err != nil {
		t.Errorf("promtool: %v\n%s", err, out)
	}
}

func TestEveryAlertHasACaseThatFiresAndOneThatDoesNot(t *testing.T) {
	var rules struct {
		Groups []struct{ Rules []struct{ Alert string } }
	}
	var cases struct {
		Tests []struct {
			Checks []struct {
				Alert    string `yaml:"alertname"`
				Expected []any  `yaml:"exp_alerts"`
			} `yaml:"alert_rule_test"`
		}
	}
	readYAML(t, "alerts.yaml", &rules)
	readYAML(t, "alerts_test.yaml", &cases)

	fires, quiet := map[string]bool{}, map[string]bool{}
	for _, test := range cases.Tests {
		for _, check := range test.Checks {
			if len(check.Expected) > 0 {
				fires[check.Alert] = true
			} else {
				quiet[check.Alert] = true
			}
		}
	}
	alerts := 0
	for _, group := range rules.Groups {
		for _, rule := range group.Rules {
			alerts++
			if !fires[rule.Alert] || !quiet[rule.Alert] {
				t.Errorf("alerts_test.yaml must show %s both firing and quiet", rule.Alert)
			}
		}
	}
	if alerts == 0 {
		t.Error("alerts.yaml has no alerts")
	}
}
