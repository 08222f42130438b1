# A backend. Its name must be the one that services.yaml gives it:
#
#   BACKEND=edge1 fairlead agent -c backend.yaml
name: ${BACKEND}
roles: backend
interfaces: [eth0]
conductor: http://198.51.100.9:7470
token_file: token
