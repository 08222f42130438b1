# The site's conductor. Make the token first, and copy it to every agent:
#
#   (umask 077; head -c 32 /dev/urandom | base64 > token)
#   fairlead conductor -c conductor.yaml
services: services.yaml
state: /var/lib/fairlead
listen: 198.51.100.9:7470
token_file: token
