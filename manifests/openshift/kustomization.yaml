# The default install, for OpenShift, which picks the volume's group itself and refuses any other.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../sqlite
patches:
- target: {kind: Deployment, name: rampgate-controller}
  patch: |
    - {op: remove, path: /spec/template/spec/securityContext/fsGroup}
