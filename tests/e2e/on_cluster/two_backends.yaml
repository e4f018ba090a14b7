apiVersion: rampgate.dev/v1alpha1
kind: RolloutPolicy
metadata: {name: bot}
spec:
  unit: {header: x-user-id}
  guardrails:
  - {name: errors, errors: {}, margin: 5pp}
  stages:
  - shadow: {percent: 50}
  - canary: {percent: 10, duration: 5s}
  - canary: {percent: 50}
  - approval: {}
  interval: 1s
---
apiVersion: rampgate.dev/v1alpha1
kind: ModelRollout
metadata: {name: bot}
spec:
  policy: bot
  stable:
    name: v1
    service: {name: bot-v1, port: 8000}
    workload: {name: bot-v1}
  router:
    resources: {requests: {cpu: 50m, memory: 128Mi}}
