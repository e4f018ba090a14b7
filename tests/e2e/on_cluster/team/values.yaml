image: ""
weights: first
failureRate: 0
prompt: Be brief.
templateReplicas: 3
rollout: false
throughRouters: false
maxSurge: null
