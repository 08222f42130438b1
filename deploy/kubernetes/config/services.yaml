tunnel:
  sources: [198.51.100.0/24] # the networks of the nodes, and of any balancers outside the cluster
services: [] # any that are not Kubernetes Services
