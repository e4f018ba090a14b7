# Status says where traffic goes and which Secrets routers mount. RBAC cannot open one field of it,
# so this keeps those who may only `patch` it, as on-call does, to status.commands.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rampgate-commands-only
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [rampgate.dev]
      apiVersions: ["*"]
      operations: [UPDATE]
      resources: [modelrollouts/status]
  matchConditions:
  - name: not-a-controller
    expression: "!authorizer.requestResource.check('update').allowed()"
  validations:
  - reason: Forbidden
    message: you may change status.commands, and nothing else in status
    expression: >-
      has(object.status)
      && object.status.all(field, field == 'commands' || field in oldObject.status)
      && oldObject.status.all(field, field == 'commands'
        || field in object.status && object.status[field] == oldObject.status[field])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rampgate-commands-only
spec:
  policyName: rampgate-commands-only
  validationActions: [Deny]
---
# Mistakes in fields that take a number or text, which a CRD's own rules cannot see.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rampgate-policies
spec:
  failurePolicy: Ignore # The controller refuses whatever these rules cannot read.
  matchConstraints:
    resourceRules:
    - apiGroups: [rampgate.dev]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE]
      resources: [rolloutpolicies]
  variables:
  - name: shares
    expression: >-
      object.spec.stages.filter(s, has(s.canary))
      .map(s, double(string(s.canary.percent).replace('%', '').trim()))
  - name: order
    expression: >-
      object.spec.stages.filter(s, !has(s.approval)).map(s,
      ['preflight', 'shadow', 'interleave', 'bandit', 'canary', 'holdback']
      .indexOf(s.map(kind, string(kind))[0]))
  - name: unbounded
    expression: >-
      object.spec.?guardrails.orValue([])
      .filter(g, !has(g.margin) && !g.exists(k, type(g[k]) == map && has(g[k].query)))
  validations:
  - expression: >-
      variables.shares.isSorted()
      && variables.shares.all(a, variables.shares.exists_one(b, a == b))
    message: "spec.stages: canary shares must rise"
  - expression: size(variables.shares) == 0 || variables.shares.min() <= 50.0
    message: "spec.stages: the verdict needs a canary stage at or below 50; add one"
  - expression: variables.order.isSorted()
    message: >-
      spec.stages: the order must be preflight, shadow, interleave, bandit, canary, holdback
  - expression: size(variables.unbounded) == 0
    messageExpression: >-
      'spec.guardrails: ' + string(variables.unbounded[0].name)
      + ' needs a margin: how much worse may it be? Write 2pp or 15%, say'
  - expression: >-
      !has(object.spec.primary)
      || has(object.spec.primary.effect) != has(object.spec.primary.margin)
    message: "spec.primary: give one of effect (it must win) or margin (it must be no worse)"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rampgate-policies
spec:
  policyName: rampgate-policies
  validationActions: [Deny]
---
# Refused at the door, since all who may read a rollout could read a credential that it holds.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rampgate-rollouts
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
    - apiGroups: [rampgate.dev]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE]
      resources: [modelrollouts]
  matchConditions:
  - name: spec-changes # A finalizer must always be able to come off.
    expression: oldObject == null || object.spec != oldObject.spec
  variables:
  - name: backends
    expression: >-
      [object.spec.stable, ?object.spec.?candidate, ?object.spec.?passthrough]
      + object.spec.?challengers.orValue([])
  validations:
  - expression: >-
      variables.backends.all(b, !has(b.headers) || b.headers.all(name,
      type(b.headers[name]) != string
      || !name.matches('(?i)authorization|cookie|api[-_]?key|secret|password|credential')))
    message: >-
      headers: a credential may not be written here; write {secret: {name: NAME, key: KEY}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rampgate-rollouts
spec:
  policyName: rampgate-rollouts
  validationActions: [Deny]
