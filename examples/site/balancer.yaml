# A balancer that follows the conductor and peers with two routers. Its name is its host name.
#
#   fairlead agent -c balancer.yaml
roles: balancer
interfaces: [eth0]
addresses: [198.51.100.2, "2001:db8:1::2"]
conductor: http://198.51.100.9:7470
token_file: token
bgp:
  asn: 65001
  router_id: 198.51.100.2
  communities: ["65000:100"]
  hold_time: 9s
  bfd: {interval: 100ms, multiplier: 3}
  peers:
    - address: 198.51.100.1
      asn: 65000
      next_hop: [198.51.100.2, "2001:db8:1::2"]
    - address: 198.51.100.6
      asn: 65000
      next_hop: [198.51.100.2, "2001:db8:1::2"]
