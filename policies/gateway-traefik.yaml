# For spec.traffic.mode: weights behind Traefik, judged from Traefik's own metrics.
# Its label for a Service is NAMESPACE-SERVICE-http-PORT@kubernetesgateway, and from 3.7.6
# httproute-...-svc-NAMESPACE-SERVICE-INDEX@kubernetesgateway. Both are matched.
apiVersion: rampgate.dev/v1alpha1
kind: RolloutPolicy
metadata: {name: gateway-traefik}
spec:
  hypothesis: The new version fails no more often, and is no slower.
  unit: {request: {}}
  guardrails:
  - name: errors # The code is 499 where the client gave up waiting.
    prometheus:
      events: traefik_service_requests_total{service=~"({{namespace}}-{{service}}-http-{{port}}|httproute-.+-svc-{{namespace}}-{{service}}-[0-9]+)@.*", code=~"5..|499"}
      total: traefik_service_requests_total{service=~"({{namespace}}-{{service}}-http-{{port}}|httproute-.+-svc-{{namespace}}-{{service}}-[0-9]+)@.*"}
    better: lower
    margin: 0.5pp
  - name: fast-answers # The share that succeed within 1.2 s, one of Traefik's default buckets.
    prometheus:
      events: traefik_service_request_duration_seconds_bucket{service=~"({{namespace}}-{{service}}-http-{{port}}|httproute-.+-svc-{{namespace}}-{{service}}-[0-9]+)@.*", code=~"2..", le="1.2"}
      total: traefik_service_request_duration_seconds_count{service=~"({{namespace}}-{{service}}-http-{{port}}|httproute-.+-svc-{{namespace}}-{{service}}-[0-9]+)@.*"}
    better: higher
    margin: 2pp
  stages:
  - canary: {percent: 1, duration: 10m}
  - canary: {percent: 10, duration: 10m}
  - canary: {percent: 50, duration: 30m}
  deadline: 2d
