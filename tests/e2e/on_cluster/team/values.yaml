image: ""
weights: first
failureRate: 0
prompt: Be brief.
templateReplicas: 2
rollout: false
throughRouters: false
maxSurge: null
