# A balancer with a conductor inside it. Any number of them can share this file and services.yaml.
#
#   fairlead agent -c agent.yaml
interfaces: eth0
services: services.yaml
bgp:
  asn: 65001
  peers:
    - {address: 198.51.100.1, asn: 65000}
