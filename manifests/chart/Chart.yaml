apiVersion: v2
name: rampgate
description: Shadow and canary rollouts for ML and LLM models, decided by statistics
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [canary, shadow, progressive-delivery, llm, mlops]
