apiVersion: v1
kind: Namespace
metadata:
  name: fairlead
  labels:
    pod-security.kubernetes.io/enforce: privileged # for the agent
