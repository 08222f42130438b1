# The least that a service needs: TCP, on IPVS, with equal weights, checked by a connect to port 80.
services:
  - name: web
    addresses: 192.0.2.10
    ports: [80, 443]
    backends: [198.51.100.11, 198.51.100.12]
