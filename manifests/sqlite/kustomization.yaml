apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../base
- controller.yaml
labels:
- pairs: {app.kubernetes.io/part-of: rampgate}
