# A classifier whose ground truth comes hours later. In shadow, one label scores both models.
# Keep each answer's x-rampgate-request-id, and when the truth is known post
# {"request": REQUEST_ID, "event": "label", "value": 1}, or 0 where it was no fraud.
apiVersion: rampgate.dev/v1alpha1
kind: RolloutPolicy
metadata: {name: late-labels}
spec:
  hypothesis: The retrained fraud model finds as much fraud, with no more false alarms.
  unit: {header: x-account-id}
  protocol: kserve
  primary:
    name: recall
    label:
      jsonPath: $.predictions[0] # For a pair of probabilities, $.predictions[0][1].
      threshold: 0.5 # The score at which you flag. It reads a class of 0 or 1 rightly too.
      measure: recall
      positive: 1
      window: 6h
    baseline: 0.8
    margin: 3pp
  guardrails:
  - name: false-alarms
    label:
      jsonPath: $.predictions[0]
      threshold: 0.5
      measure: falsePositiveRate
      positive: 1
      window: 6h
    baseline: 0.02
    margin: 1pp
  - {name: errors, errors: {}, margin: 0.5pp}
  - {name: disagreement, disagreement: {tolerance: 0.2}, margin: 10pp, action: warn}
  stages:
  # No account meets the candidate until the labels have cleared it.
  - shadow: {percent: 100, duration: 1d, require: [recall, false-alarms]}
  - canary: {percent: 10, duration: 12h}
  - canary: {percent: 50, duration: 1d}
  deadline: 21d
