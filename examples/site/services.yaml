# A site with both engines, both families, and backends that services share.
tunnel:
  sources: [198.51.100.0/29, "2001:db8:1::/64"]

groups:
  edge:
    - {name: edge1, address: 198.51.100.11, weight: 2}
    - {name: edge2, address: 198.51.100.12}
    - {name: edge3, address: 198.51.100.13, drain: true}

# Keys that start with x- are ignored, so they can hold anchors.
x-dns: &dns
  addresses: [192.0.2.53, "2001:db8:f::53"]
  ports: 53
  health: {dns: example.com}
  when_down: withdraw
  backends:
    - {name: ns1, address: 198.51.100.21}
    - {name: ns2, address: "2001:db8:2::22"}

services:
  - name: web
    addresses: [192.0.2.10, "2001:db8:f::10"]
    ports: [80, 443]
    engine: xdp
    table: adaptive
    health: {http: /healthz, host: www.example.com, tunnel: true}
    group: edge

  - name: customers
    addresses: 203.0.113.0/25
    ports: [443, 8000-8099]
    engine: xdp
    hash: source
    stage: canary
    canary: [lb1]
    group: edge

  - name: dns-tcp
    <<: *dns

  - name: dns-udp
    <<: *dns
    protocol: udp
    udp: datagram
