apiVersion: rampgate.dev/v1alpha1
kind: ClusterRolloutPolicy
metadata: {name: scenario}
spec:
  unit: {header: x-user-id}
  guardrails:
  - {name: errors, errors: {}, margin: 1pp}
  stages:
  - canary: {percent: 20, duration: 2s}
  - canary: {percent: 50}
  interval: 1s
  bake: 5s
