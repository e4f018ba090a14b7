# What every install has. It lacks the controller, which depends on its database:
# apply `manifests` or `manifests/ha`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- namespace.yaml
- crds.yaml
- admission.yaml
- controller-rbac.yaml
- roles.yaml
- service.yaml
- network-policy.yaml
labels:
- pairs: {app.kubernetes.io/part-of: rampgate}
configMapGenerator:
- name: rampgate-config
  namespace: rampgate-system
  files: [config.yaml]
