apiVersion: apps/v1
kind: Deployment
metadata:
  name: rampgate-controller
  namespace: rampgate-system
spec:
  replicas: 1
  strategy: {type: Recreate} # One process owns the file. Routers keep their evidence meanwhile.
  template:
    spec:
      securityContext: {fsGroup: 65532} # Or a new volume would be root's alone.
      containers:
      - name: controller
        env:
        - {name: RAMPGATE_DATABASE, value: "sqlite:////data/rampgate.db"}
        volumeMounts:
        - {name: data, mountPath: /data}
      volumes:
      - name: data
        persistentVolumeClaim: {claimName: rampgate-data}
