package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"math"
	"os"
	"strconv"
	"strings"
)

// figure is one benchmark's result.
type figure struct {
	Package string `json:"package"`
	Name    string `json:"name"`
	// Metrics are by unit.
	Metrics map[string]float64 `json:"metrics"`
}

// runBenchmarks runs the jobs in turn, and writes their results to jsonFile if that is set.
func runBenchmarks(jobs []job, jsonFile string) error {
	var output bytes.Buffer
	err := runInTurn(jobs, io.MultiWriter(os.Stdout, &output))
	if jsonFile == "" {
		return err
	}
	text, problem := json.MarshalIndent(parseFigures(output.String()), "", "  ")
	return errors.Join(err, problem, os.WriteFile(jsonFile, append(text, '\n'), 0o644))
}

// parseFigures reads lines of the form "BenchmarkName ITERATIONS VALUE UNIT...".
func parseFigures(output string) []figure {
	figures, pkg := []figure{}, ""
	for line := range strings.Lines(output) {
		fields := strings.Fields(line)
		if len(fields) == 2 && fields[0] == "pkg:" {
			pkg = fields[1]
		}
		if len(fields) < 4 || !strings.HasPrefix(fields[0], "Benchmark") {
			continue
		}
		f := figure{pkg, fields[0], map[string]float64{}}
		for i := 2; i+1 < len(fields); i += 2 {
			if value, err := strconv.ParseFloat(fields[i], 64); err == nil && !math.IsNaN(value) && !math.IsInf(value, 0) {
				f.Metrics[fields[i+1]] = value
			}
		}
		if len(f.Metrics) > 0 {
			figures = append(figures, f)
		}
	}
	return figures
}
