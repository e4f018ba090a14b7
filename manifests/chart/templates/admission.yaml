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
# No gateway reads a status, so on-call's rollback patches the route. This keeps on-call to the
# backends of routes that a rollout has claimed. It leaves alone whoever may `update` the route.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rampgate-backends-only
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [gateway.networking.k8s.io]
      apiVersions: ["*"]
      operations: [UPDATE]
      resources: [httproutes, grpcroutes]
  matchConditions:
  - name: on-call
    expression: >-
      !authorizer.requestResource.check('update').allowed()
      && authorizer.group('rampgate.dev').resource('modelrollouts').subresource('status')
        .namespace(request.namespace).check('patch').allowed()
  - name: not-a-controller
    expression: >-
      !authorizer.group('rampgate.dev').resource('modelrollouts').subresource('status')
        .namespace(request.namespace).check('update').allowed()
  variables:
  - name: before
    expression: oldObject.spec.?rules.orValue([])
  - name: after
    expression: object.spec.?rules.orValue([])
  - name: indexes # A route has at most 16 rules.
    expression: >-
      [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15].filter(i, i < size(variables.before))
  validations:
  - reason: Forbidden
    message: you may change only a route that a rollout has claimed
    expression: "'rampgate.dev/claims' in oldObject.metadata.?annotations.orValue({})"
  - reason: Forbidden
    message: you may change a route's backends within its namespace, and nothing else
    expression: >-
      [object, oldObject].all(route,
        route.spec.all(field, field == 'rules' || field in object.spec && field in oldObject.spec
          && object.spec[field] == oldObject.spec[field])
        && route.metadata.?annotations.orValue({}).all(name, name == 'rampgate.dev/claims'
          || object.metadata.?annotations[?name] == oldObject.metadata.?annotations[?name]))
      && object.metadata.?labels == oldObject.metadata.?labels
      && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
      && object.metadata.?finalizers == oldObject.metadata.?finalizers
      && size(variables.after) == size(variables.before)
      && variables.indexes.all(i, [variables.before[i]].all(old, [variables.after[i]].all(new,
        [old, new].all(rule, rule.all(field, field in ['backendRefs', 'filters']
          || field in old && field in new && old[field] == new[field]))
        && new.?filters.orValue([]).all(f, f in old.?filters.orValue([]))
        && old.?filters.orValue([]).all(f, f.type == 'RequestMirror' || f in new.?filters.orValue([]))
        && new.?backendRefs.orValue([]).all(ref, old.?backendRefs.orValue([]).exists(was,
          ref.?filters == was.?filters
          && ref.?kind.orValue('Service') == was.?kind.orValue('Service')
          && ref[?'namespace'].orValue(request.namespace) == was[?'namespace'].orValue(request.namespace)
          && (ref[?'namespace'].orValue(request.namespace) == request.namespace || ref.name == was.name))))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rampgate-backends-only
spec:
  policyName: rampgate-backends-only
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
      resources: [rolloutpolicies, clusterrolloutpolicies]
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
      [?object.spec.?stable, ?object.spec.?candidate, ?object.spec.?passthrough,
      ?object.spec.?backend]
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
---
# The controller makes pods from these two fields. It does so only for those who could themselves.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rampgate-deployers-only
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [rampgate.dev]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE]
      resources: [modelrollouts]
  variables:
  - name: deploys
    expression: >-
      authorizer.group('apps').resource('deployments').namespace(request.namespace)
        .check('create').allowed()
  validations:
  - reason: Forbidden
    message: "spec.workloadRef: only someone who may create Deployments here may set or change it"
    expression: >-
      !has(object.spec.workloadRef)
      || oldObject != null && object.spec.?workloadRef == oldObject.spec.?workloadRef
      || variables.deploys
  - reason: Forbidden
    message: >-
      spec.router.podTemplate: only someone who may create Deployments here may set or change it
    expression: >-
      !object.spec.?router.?podTemplate.hasValue()
      || oldObject != null && object.spec.?router.?podTemplate == oldObject.spec.?router.?podTemplate
      || variables.deploys
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rampgate-deployers-only
spec:
  policyName: rampgate-deployers-only
  validationActions: [Deny]
---
# RBAC cannot tell the controller's own objects from a team's. This keeps it off the team's.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rampgate-own-objects-only
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: ["", apps, autoscaling, policy, rbac.authorization.k8s.io]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE, DELETE]
      resources:
      - configmaps
      - deployments
      - horizontalpodautoscalers
      - poddisruptionbudgets
      - rolebindings
      - roles
      - serviceaccounts
      - services
    - apiGroups: [rampgate.dev]
      apiVersions: ["*"]
      operations: [UPDATE]
      resources: [modelrollouts]
  matchConditions:
  - name: the-controller
    expression: >-
      request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:rampgate-controller'
  variables:
  - name: isRollout
    expression: request.resource.resource == 'modelrollouts'
  - name: written
    expression: "request.operation == 'CREATE' ? object : oldObject"
  validations:
  - reason: Forbidden
    message: the controller may write only what has the label rampgate.dev/rollout
    expression: >-
      variables.isRollout || 'rampgate.dev/rollout' in variables.written.metadata.?labels.orValue({})
  - reason: Forbidden
    message: the controller may not change a rollout's spec
    expression: "!variables.isRollout || object.spec == oldObject.spec"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rampgate-own-objects-only
spec:
  policyName: rampgate-own-objects-only
  validationActions: [Deny]
---
# Until its team commits the routers' selector, Git has another for a Service that `rampgate adopt`
# or `eject` has patched. This refuses the two applies of it that would leave clients with no pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rampgate-adopted-services
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      operations: [UPDATE]
      resources: [services]
  matchConditions:
  - name: patched-by-rampgate
    expression: >-
      oldObject.metadata.?labels.orValue({}).exists(name,
      name in ['rampgate.dev/rollout', 'rampgate.dev/ejected', 'rampgate.dev/bypassed'])
  - name: selector-changes
    expression: object.spec.?selector != oldObject.spec.?selector
  variables:
  - name: manager
    expression: request.options.?fieldManager.orValue('')
  - name: terms
    expression: object.spec.?selector.orValue({}).map(name, name + '=' + object.spec.selector[name])
  - name: ours
    expression: >-
      variables.terms.filter(term, term.startsWith('rampgate.dev/rollout=')
      || term in ['app.kubernetes.io/name=rampgate', 'app.kubernetes.io/component=router'])
  - name: notes
    expression: oldObject.metadata.?annotations.orValue({})
  validations:
  - reason: Forbidden
    message: >-
      Helm would merge this selector with the one that rampgate set, and the Service would reach no
      pod. Commit the selector that `rampgate adopt` prints, or the one that the Service has now
    expression: >-
      !variables.manager.startsWith('helm') || size(variables.ours) == size(variables.terms)
      || variables.ours.all(term, term == 'app.kubernetes.io/component=router')
  - reason: Forbidden
    message: >-
      no ready pod has this selector any more, and the Service's clients are served through
      Rampgate's routers. Commit the selector that `rampgate adopt` prints
    expression: >-
      variables.manager == 'rampgate' || !('rampgate.dev/former-pods' in variables.notes)
      || !sets.equivalent(variables.terms, variables.notes['rampgate.dev/former-selector'].split(','))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rampgate-adopted-services
spec:
  policyName: rampgate-adopted-services
  validationActions: [Deny]
