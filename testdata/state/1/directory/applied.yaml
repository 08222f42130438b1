filter: [{name: ntp, protocol: udp, source_ports: 123}]
tunnel: {sources: ["198.51.100.0/26", "2001:db8:100::/64"]}
services:
  - addresses: ["192.0.2.10", "2001:db8:f::10"]
    engine: xdp
    health: none
    name: web
    ports: ["80", "7000"]
    protocol: tcp
    backends:
      - {address: 198.51.100.66, name: a}
      - {address: 198.51.100.130, name: b}
      - {address: 198.51.100.67, name: c}
  - addresses: ["192.0.2.20"]
    buckets: 1024
    engine: xdp
    health: none
    name: applied
    ports: ["80", "7000"]
    protocol: tcp
    table: adaptive
    backends:
      - {address: 198.51.100.66, name: a}
      - {address: 198.51.100.130, name: b, weight: 3}
      - {address: 198.51.100.67, name: c}
