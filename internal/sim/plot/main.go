// Command plot runs the standard simulation of load feedback, and prints it as an SVG picture.
package main

import (
	"fmt"
	"strings"

	"fairlead/internal/sim"
)

const (
	width, height            = 760, 380
	left, right, top, bottom = 50, 20, 50, 45
	highestLoad              = 2.5
)

func main() {
	rounds := sim.StandardFeedback().Run()
	x := func(round int) float64 { return left + float64(round)*(width-left-right)/float64(len(rounds)) }
	y := func(load float64) float64 { return height - bottom - load*(height-top-bottom)/highestLoad }

	fmt.Printf(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="12">`+"\n", width, height)
	fmt.Println(`<rect width="100%" height="100%" fill="white"/>`)
	fmt.Printf(`<text x="%d" y="20" font-size="14" font-weight="bold">Measured load of %d simulated backends, relative to the mean</text>`+"\n", left, len(rounds[0].Loads))
	fmt.Printf(`<text x="%d" y="38">Rounds 21 to 30: all within %.1f%% on average. Round 30: %.2f%% of packets on the second hop. Broken: %d. The band is 5%%.</text>`+"\n",
		left, 100*sim.Spread(rounds[20:30]), 100*rounds[29].SecondHop, rounds[len(rounds)-1].Broken)
	fmt.Printf(`<rect x="%d" y="%.0f" width="%d" height="%.0f" fill="#fde68a"/>`+"\n", left, y(1.05), width-left-right, y(0.95)-y(1.05))
	for load := 0.0; load <= highestLoad; load += 0.5 {
		fmt.Printf(`<path d="M%d %.0fH%d" stroke="#ddd"/><text x="%d" y="%.0f" text-anchor="end">%.1f</text>`+"\n", left, y(load), width-right, left-8, y(load)+4, load)
	}
	for round := 0; round <= len(rounds); round += 10 {
		fmt.Printf(`<text x="%.0f" y="%d" text-anchor="middle">%d</text>`+"\n", x(round), height-bottom+18, round)
	}
	fmt.Printf(`<text x="%d" y="%d" text-anchor="middle">round of 30 s</text>`+"\n", width/2, height-8)
	fmt.Println(`<g fill="none" stroke="#1d4ed8" stroke-opacity="0.15">`)
	for n := range rounds[0].Loads {
		points := make([]string, len(rounds))
		for i, round := range rounds {
			points[i] = fmt.Sprintf("%.0f,%.0f", x(i), y(round.Loads[n]))
		}
		fmt.Printf(`<polyline points="%s"/>`+"\n", strings.Join(points, " "))
	}
	fmt.Println("</g></svg>")
}
