name: ${NODE_NAME}
roles: [balancer, backend] # with balancers outside the cluster: [backend], and no bgp
interfaces: [eth0]
addresses: ["${NODE_IP}"]
engines: [xdp] # IPVS and iptables are kube-proxy's
conductor: http://fairlead-conductor.fairlead.svc:7470
token_file: token
metrics: 127.0.0.1:7471 # the probes in the DaemonSet need it
bgp:
  asn: 65001
  graceful_restart: 30s
  peers:
    - {address: 198.51.100.65, asn: 65000, nodes: {topology.kubernetes.io/zone: a}}
    - {address: 198.51.100.129, asn: 65000, nodes: {topology.kubernetes.io/zone: b}}
