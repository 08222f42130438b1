# docs/kubernetes.md says how to install this. Edit the three files under config/, and the image below.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fairlead
resources:
  - namespace.yaml
  - rbac.yaml
  - conductor.yaml
  - agent.yaml
# The maps' names carry a hash of their content, so an edit rolls the pods that read them.
configMapGenerator:
  - name: fairlead-conductor-config
    files: [config/conductor.yaml, config/services.yaml]
  - name: fairlead-agent-config
    files: [config/agent.yaml]
images:
  - name: fairlead
    newName: registry.example.com/fairlead
    newTag: dev
